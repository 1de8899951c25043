//! Runs the binary on bundles, with no engine, on the backend that the configuration names.

mod checkpoint;
mod exec;
mod failures;
mod harness;
mod hooks;
mod hostile_text;
mod jail;
mod lifecycle;
mod memory;
mod mounts;
mod refusals;
mod resize;
mod settings;
mod shortages;
mod streams;
mod templates;
