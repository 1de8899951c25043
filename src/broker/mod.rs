//! The guest's network.
