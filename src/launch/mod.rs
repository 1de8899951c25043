//! Puts a coding agent in a sandbox, as a client of the user's own engine.

pub mod agent;
mod credentials;
pub mod home;
mod home_rules;
pub mod image;
