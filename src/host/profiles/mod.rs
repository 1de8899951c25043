//! Reads profiles from TOML, and combines them with each other and with the built-in presets.
//!
//! A [`Layer`] is what one table or file says. A [`Stack`] lays several over each other, each after
//! what it `extends`, and gives a [`Profile`](crate::plan::Profile). Lists add up, the later layer
//! wins for a single value, and secrets of the same name are merged key by key.
//!
//! ```
//! use agentvm::host::profiles::{self, Layer, Profiles, Stack};
//!
//! let agent = Layer::from_table("profile.extends = ['claude']", "/a.toml".as_ref(), "profile")?;
//! let user = Layer::from_file("allow = ['example.com']", "/launch.toml".as_ref(), &[])?;
//! let mut stack = Stack::default();
//! for layer in [Layer::extending(["npm", "pypi"]), agent, user] {
//!     // With a configuration's `profiles` here, `extends` could name those too.
//!     stack.push(layer, &Profiles::default())?;
//! }
//! // A preset's secret is kept only if its variable is set.
//! let profile = stack.finish("mine", |variable| variable == "ANTHROPIC_API_KEY")?;
//! assert_eq!(profiles::from_toml("mine", &profiles::to_toml(&profile)?)?, profile);
//! # anyhow::Ok(())
//! ```
//!
//! [`Layer::read`] reads a file, [`project_layer`] has the rules saved for a project, and
//! [`to_masked_toml`] prints a profile for people.

mod layer;
mod named;
mod origin;
mod presets;
mod saved;
mod secret;
mod values;
mod write;

pub use layer::Layer;
pub use named::{Profiles, Stack};
pub use presets::{PRESETS, Preset};
pub use saved::{SavedRules, project_layer};
pub(super) use values::{duration, socket_path};
pub use write::{from_toml, to_masked_toml, to_toml};

#[cfg(test)]
mod tests;
