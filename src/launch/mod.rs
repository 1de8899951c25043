//! Puts a coding agent in a sandbox, as a client of the user's own engine. `docs/launch.md` is the
//! manual, and [`launcher`] has the steps.

pub mod agent;
pub mod handover;
pub mod home;
pub mod image;
pub mod state;

mod commands;
mod credentials;
mod engine;
mod home_rules;
mod keys;
mod launcher;
mod profile;
mod project;
mod session;

pub use engine::EngineName;
pub use launcher::{Launch, LaunchOptions};
pub use profile::NAME as PROFILE_NAME;
pub use project::current as current_project;
