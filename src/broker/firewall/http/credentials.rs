//! Swaps a placeholder for its secret, and takes every other credential out of a request.

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{HeaderName, HeaderValue, LOCATION};
use hyper::{HeaderMap, Request, Uri};

use super::query;
use crate::policy::{Secret, SecretLocation};

/// A header with one of these in its name is taken for a credential.
const CREDENTIAL_WORDS: [&str; 8] =
    ["auth", "cookie", "credential", "jwt", "key", "passw", "secret", "token"];
const HARMLESS: [&str; 3] = ["idempotency-key", "sec-websocket-key", "x-idempotency-key"];
/// What services ask for as the password when the token is the user's name.
const FILLER_PASSWORDS: [&str; 5] = ["", "x", "X", "x-oauth-basic", "api_token"];

/// Lists the secrets that [`swap`] put into a request, and the credentials that it removed.
#[derive(Debug)]
pub struct SwapOutcome {
    /// The names of the secrets that were put in.
    pub sent: Vec<String>,
    pub removed: Vec<SecretLocation>,
}

/// `due` are the secrets that may go to this request's host. It fails if the request asks for some,
/// and none of those has a value.
pub fn swap<'a, B>(
    request: &mut Request<B>,
    due: impl Iterator<Item = &'a Secret>,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<SwapOutcome> {
    let names = request.headers().keys().filter(|it| is_credential(it));
    let mut to_clear: Vec<_> = names.cloned().map(SecretLocation::Header).collect();
    let (mut to_fill, mut withdrawn) = (Vec::<(&Secret, String)>::new(), None);
    for secret in due {
        to_clear.push(secret.location.clone());
        let is_taken = to_fill.iter().any(|(other, _)| other.location == secret.location);
        let Some(format) = format_in(request, secret).filter(|_| !is_taken) else { continue };
        match value_of(&secret.name) {
            Some(value) => to_fill.push((secret, format.fill(&value))),
            None => withdrawn = Some(&secret.name),
        }
    }
    if let Some(name) = withdrawn.filter(|_| to_fill.is_empty()) {
        bail!("the secret {name} can no longer be read on the host");
    }
    let mut outcome = SwapOutcome { sent: Vec::new(), removed: Vec::new() };
    for location in to_clear {
        let is_filled = to_fill.iter().any(|(secret, _)| secret.location == location);
        if !is_filled && set(request, &location, None)? {
            outcome.removed.push(location);
        }
    }
    for (secret, value) in to_fill {
        set(request, &secret.location, Some(&value))?;
        outcome.sent.push(secret.name.clone());
    }
    Ok(outcome)
}

/// Puts the placeholder back into a redirect in which a query parameter's key has been masked.
pub fn restore_in_redirect<'a>(headers: &mut HeaderMap, secrets: impl Iterator<Item = &'a Secret>) {
    for secret in secrets {
        if let SecretLocation::Query(name) = &secret.location
            && let Some(Ok(url)) = headers.get(LOCATION).map(HeaderValue::to_str)
            && let Some(Ok(url)) =
                query::unmask(url, name, &secret.placeholder).map(HeaderValue::try_from)
        {
            headers.insert(LOCATION, url);
        }
    }
}

/// How the request holds the secret's placeholder, if it is in the secret's own place.
fn format_in<B>(request: &Request<B>, secret: &Secret) -> Option<CredentialFormat> {
    match &secret.location {
        SecretLocation::Header(name) => {
            let mut values = request.headers().get_all(name).iter().flat_map(HeaderValue::to_str);
            values.find_map(|value| CredentialFormat::of(value, &secret.placeholder))
        }
        SecretLocation::Query(name) => {
            let is_there = query::has_value(request.uri().query()?, name, &secret.placeholder);
            is_there.then_some(CredentialFormat::Plain)
        }
    }
}

/// Replaces or removes all that the request has in one place. Returns whether it had anything.
fn set<B>(
    request: &mut Request<B>,
    location: &SecretLocation,
    value: Option<&str>,
) -> Result<bool> {
    match (location, value) {
        (SecretLocation::Header(name), None) => Ok(request.headers_mut().remove(name).is_some()),
        (SecretLocation::Header(name), Some(value)) => {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            Ok(request.headers_mut().insert(name, value).is_some())
        }
        (SecretLocation::Query(name), value) => {
            let uri = request.uri();
            let Some(old) = uri.query().filter(|it| query::has(it, name)) else { return Ok(false) };
            let new = query::set(old, name, value);
            let target = format!("{}{}{new}", uri.path(), if new.is_empty() { "" } else { "?" });
            let mut parts = uri.clone().into_parts();
            parts.path_and_query = Some(target.try_into().context("put the key into the URL")?);
            *request.uri_mut() = Uri::from_parts(parts)?;
            Ok(true)
        }
    }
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

    fn secret(name: &str, location: SecretLocation, placeholder: &str) -> Secret {
        let (source, hosts) = (SecretSource::File("/key".into()), Vec::new());
        Secret { name: name.into(), source, hosts, location, placeholder: placeholder.into() }
    }

    fn header(name: &'static str) -> SecretLocation {
        SecretLocation::Header(HeaderName::from_static(name))
    }

    /// The request's headers afterwards, in order of their names.
    fn swapped_by(
        secrets: &[Secret],
        lines: &[(&str, &str)],
        value_of: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<String>> {
        let builder = lines.iter().fold(Request::get("/"), |it, line| it.header(line.0, line.1));
        let mut request = builder.body(())?;
        swap(&mut request, secrets.iter(), value_of)?;
        let lines = request.headers().iter();
        let mut lines: Vec<_> =
            lines.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
        lines.sort();
        Ok(lines)
    }

    fn swapped(lines: &[(&str, &str)], value: Option<&str>) -> Result<Vec<String>> {
        let secrets = [secret("KEY", header("authorization"), "fake")];
        swapped_by(&secrets, lines, |_| value.map(Into::into))
    }

    #[test]
    fn two_secrets_for_one_host_work_together_and_each_alone() {
        let secrets = [
            secret("KEY", header("x-api-key"), "k"),
            secret("TOKEN", header("authorization"), "t"),
        ];
        let lines = [("authorization", "Bearer t"), ("x-api-key", "k")];
        let expected = ["authorization: Bearer TOKEN", "x-api-key: KEY"];
        let both = |name: &str| Some(name.to_owned());
        assert_eq!(swapped_by(&secrets, &lines, both).unwrap(), expected);
        for (index, given) in ["TOKEN", "KEY"].into_iter().enumerate() {
            let alone = [expected[index]];
            assert_eq!(swapped_by(&secrets, &lines[index..=index], both).unwrap(), alone);
            let one = |name: &str| both(name).filter(|name| name == given);
            assert_eq!(swapped_by(&secrets, &lines, one).unwrap(), alone);
        }
    }

    #[test]
    fn a_query_secret_is_swapped_in_its_one_parameter() {
        let secrets = [secret("KEY", SecretLocation::Query("key".into()), "fake")];
        for (sent, expected) in [
            ("/fake?a=fake&key=fake&b=%2f", "/fake?a=fake&key=a%2Fb%26c&b=%2f"),
            ("https://a.test/?k%65y=mine&key=f%61ke", "https://a.test/?key=a%2Fb%26c"),
            ("/?key=mine&keys=fake", "/?keys=fake"),
            ("/?key=fake,mine", "/"),
        ] {
            let mut request = Request::get(sent).header("x-key", "fake").body(()).unwrap();
            swap(&mut request, secrets.iter(), |_| Some("a/b&c".into())).unwrap();
            assert_eq!(request.uri().to_string(), expected);
            assert!(request.headers().is_empty());
        }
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
