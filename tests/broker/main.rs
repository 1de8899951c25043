//! The broker, driven by a scripted guest that speaks raw frames. No VM runs.
//!
//! Each test moves its thread into a network namespace of its own, with no route out.

mod datagrams;
mod guest;
mod limits;
mod links;
mod namespace;
mod profile;
mod streams;
mod tcp;
