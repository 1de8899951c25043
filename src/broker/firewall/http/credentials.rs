//! Swaps a placeholder for its secret, and takes every other credential out of a request.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use crate::policy::{Secret, SecretLocation};

/// A header with one of these in its name is taken for a credential.
const CREDENTIAL_WORDS: [&str; 8] =
    ["auth", "cookie", "credential", "jwt", "key", "passw", "secret", "token"];
const HARMLESS: [&str; 3] = ["idempotency-key", "sec-websocket-key", "x-idempotency-key"];
/// What services ask for as the password when the token is the user's name.
const FILLER_PASSWORDS: [&str; 5] = ["", "x", "X", "x-oauth-basic", "api_token"];

/// Lists the secrets that [`swap`] put into a request, and the headers that it removed.
#[derive(Debug)]
pub struct SwapOutcome {
    /// The names of the secrets that were put in.
    pub sent: Vec<String>,
    pub removed: Vec<HeaderName>,
}

/// `due` are the secrets that may go to this request's host.
pub fn swap<'a>(
    headers: &mut HeaderMap,
    due: impl Iterator<Item = &'a Secret>,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<SwapOutcome> {
    let mut to_remove: Vec<HeaderName> =
        headers.keys().filter(|it| is_credential(it)).cloned().collect();
    let (mut swapped, mut names) = (HeaderMap::new(), Vec::new());
    for secret in due {
        let SecretLocation::Header(header) = &secret.location else { continue };
        to_remove.push(header.clone());
        let mut values = headers.get_all(header).iter().flat_map(HeaderValue::to_str);
        let Some(format) =
            values.find_map(|value| CredentialFormat::of(value, &secret.placeholder))
        else {
            continue;
        };
        let value = value_of(&secret.name).with_context(|| {
            format!("the secret {} can no longer be read on the host", secret.name)
        })?;
        let mut value = HeaderValue::try_from(format.fill(&value))?;
        value.set_sensitive(true);
        swapped.insert(header.clone(), value);
        names.push(secret.name.clone());
    }
    to_remove.retain(|name| headers.remove(name).is_some() && !swapped.contains_key(name));
    headers.extend(swapped);
    Ok(SwapOutcome { sent: names, removed: to_remove })
}

fn is_credential(name: &HeaderName) -> bool {
    CREDENTIAL_WORDS.iter().any(|word| name.as_str().contains(word))
        && !HARMLESS.contains(&name.as_str())
}

/// Says how a header holds the placeholder: alone, after a scheme, or inside Basic authentication.
/// It has room for nothing else, such as the guest's own key.
enum CredentialFormat {
    Plain,
    Scheme(String),
    Password { user: String },
    User { password: String },
}

impl CredentialFormat {
    fn of(value: &str, placeholder: &str) -> Option<Self> {
        let Some((scheme, rest)) = value.trim().split_once(' ') else {
            return (value.trim() == placeholder).then_some(Self::Plain);
        };
        if rest.trim_start() == placeholder {
            let is_word =
                scheme.len() <= 16 && scheme.bytes().all(|c| c.is_ascii_alphabetic() || c == b'-');
            return is_word.then(|| Self::Scheme(scheme.into()));
        }
        scheme.eq_ignore_ascii_case("basic").then_some(())?;
        let pair = String::from_utf8(BASE64_STANDARD.decode(rest.trim_start()).ok()?).ok()?;
        match pair.split_once(':')? {
            (user, password) if password == placeholder => {
                Some(Self::Password { user: user.into() })
            }
            (user, password) if user == placeholder && FILLER_PASSWORDS.contains(&password) => {
                Some(Self::User { password: password.into() })
            }
            _ => None,
        }
    }

    fn fill(self, secret: &str) -> String {
        let basic = |pair: String| format!("Basic {}", BASE64_STANDARD.encode(pair));
        match self {
            Self::Plain => secret.into(),
            Self::Scheme(scheme) => format!("{scheme} {secret}"),
            Self::Password { user } => basic(format!("{user}:{secret}")),
            Self::User { password } => basic(format!("{secret}:{password}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::SecretSource;

    fn swapped(lines: &[(&'static str, &str)], value: Option<&str>) -> Result<Vec<String>> {
        let secret = Secret {
            name: "KEY".into(),
            source: SecretSource::File("/key".into()),
            hosts: Vec::new(),
            location: SecretLocation::Header(hyper::header::AUTHORIZATION),
            placeholder: "fake".into(),
        };
        let pairs =
            lines.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let mut headers = pairs.collect();
        swap(&mut headers, [&secret].into_iter(), |_| value.map(Into::into))?;
        Ok(headers
            .iter()
            .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
            .collect())
    }

    #[test]
    fn a_placeholder_is_swapped_plain_after_a_scheme_and_inside_basic() {
        let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
        for (sent, expected) in [
            ("fake".into(), "real".into()),
            ("Bearer fake".into(), "Bearer real".into()),
            ("token fake".into(), "token real".into()),
            (basic("git:fake"), basic("git:real")),
            (basic("fake:"), basic("real:")),
        ] {
            let headers = swapped(&[("authorization", &sent)], Some("real")).unwrap();
            assert_eq!(headers, [format!("authorization: {expected}")]);
        }
    }

    #[test]
    fn it_is_swapped_nowhere_else_and_no_other_credential_passes() {
        let own = format!("Basic {}", BASE64_STANDARD.encode("fake:mine"));
        let lines = [
            ("authorization", "Bearer mine"),
            ("authorization", "Bearer mine, fake"),
            ("authorization", &own),
            ("x-api-key", "fake"),
            ("x_goog_api_key", "mine"),
            ("private-token", "mine"),
            ("cookie", "mine"),
            ("user-agent", "fake"),
        ];
        assert_eq!(swapped(&lines, Some("real")).unwrap(), ["user-agent: fake"]);
    }

    #[test]
    fn a_withdrawn_secret_fails_the_request() {
        assert!(swapped(&[("authorization", "fake")], None).is_err());
    }
}
