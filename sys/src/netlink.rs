//! Reads the attributes of netlink messages.

use zerocopy::FromBytes;

/// Iterates over the attributes of a netlink message, as pairs of type and value.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(mut self, wanted: u16) -> Option<&'a [u8]> {
        self.find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
    }

    pub fn number(self, wanted: u16) -> Option<u32> {
        u32::read_from_bytes(self.get(wanted)?).ok()
    }

    pub fn only(self, wanted: &'a [u16]) -> impl Iterator<Item = (u16, &'a [u8])> {
        self.filter(|(kind, _)| wanted.contains(kind))
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(self.0).ok()?;
        let value = self.0.get(4..len.into())?;
        self.0 = self.0.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    }
}
