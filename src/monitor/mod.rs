//! The monitor and the stand-in: the host's end of the control channel.
