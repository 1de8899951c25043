//! Says which of the two lists of rules is meant.

use serde::{Deserialize, Serialize};

/// Says whether a rule allows or denies what it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Deny,
}
