//! Reads and rewrites one parameter of a URL's query, and leaves every other byte as it was.

use percent_encoding::{percent_decode_str, utf8_percent_encode};

use crate::broker::firewall::mask::RESERVED;

/// Whether `text`, a part of a URL, spells `plain`.
fn spells(text: &str, plain: &str) -> bool {
    percent_decode_str(text).eq(plain.bytes())
}

/// The value of `pair`, if it is the parameter `name`.
fn value_of<'a>(pair: &'a str, name: &str) -> Option<&'a str> {
    let (own, value) = pair.split_once('=').unwrap_or((pair, ""));
    spells(own, name).then_some(value)
}

fn pair(name: &str, value: &str) -> String {
    format!("{name}={}", utf8_percent_encode(value, RESERVED))
}

pub fn has(query: &str, name: &str) -> bool {
    query.split('&').any(|pair| value_of(pair, name).is_some())
}

pub fn has_value(query: &str, name: &str, value: &str) -> bool {
    query.split('&').filter_map(|pair| value_of(pair, name)).any(|own| spells(own, value))
}

/// Leaves the parameter once, with `value`, where it first was. With no value, removes it.
pub fn set(query: &str, name: &str, mut value: Option<&str>) -> String {
    let pairs = query.split('&').filter_map(|old| match value_of(old, name) {
        Some(_) => value.take().map(|value| pair(name, value)),
        None => Some(old.to_owned()),
    });
    pairs.collect::<Vec<_>>().join("&")
}

/// Puts the placeholder where a URL's parameter has been masked, so that the client can follow it.
pub fn unmask(url: &str, name: &str, placeholder: &str) -> Option<String> {
    let (before, rest) = url.split_once('?')?;
    let (query, fragment) = rest.split_at(rest.find('#').unwrap_or(rest.len()));
    let is_masked = |value: &str| !value.is_empty() && value.bytes().all(|byte| byte == b'*');
    query.split('&').filter_map(|pair| value_of(pair, name)).find(|value| is_masked(value))?;
    Some(format!("{before}?{}{fragment}", set(query, name, Some(placeholder))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_masked_redirect_gets_the_placeholder_back() {
        let unmasked = |url| unmask(url, "key", "fake");
        assert_eq!(unmasked("/b?a=*&key=***#top").as_deref(), Some("/b?a=*&key=fake#top"));
        assert_eq!(unmasked("/b?key=theirs"), None);
        assert_eq!(unmasked("/key=***"), None);
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(256))]

        #[test]
        fn a_value_stays_in_its_parameter_and_the_rest_is_untouched(
            query in "(key|k%65y|keys|a|=|&|%|;){0,12}",
            value in "[ -~]{1,12}",
        ) {
            let changed = set(&query, "key", Some(&value));
            prop_assert_eq!(has_value(&changed, "key", &value), has(&query, "key"));
            prop_assert_eq!(set(&changed, "key", None), set(&query, "key", None));
            prop_assert!(!has(&set(&query, "key", None), "key"));
        }
    }
}
