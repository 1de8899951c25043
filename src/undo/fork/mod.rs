//! Copies a running guest, with its reviews and rules, for another container to start from.

mod guest;
mod origin;

pub use guest::{ForkedGuest, staging_in};
pub use origin::{WEAKER_COPY, check_copy, forget_origin, image_of, present_spec};
