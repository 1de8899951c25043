//! Recognises credentials, so that one which lies among the files that are copied stays behind.

use std::path::Path;

const FILES: [&str; 21] = [
    "*.key",
    "*.p12",
    "*.pem",
    "*.pfx",
    "*credentials",
    "*credentials.json",
    "*token.json",
    "*tokens.json",
    ".aws",
    ".docker",
    ".env",
    ".env.*",
    ".gnupg",
    ".kube",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".ssh",
    "auth.json",
    "id_[dre][csd][ad2]*",
    "oauth_creds.json",
];
const SETTINGS: [&str; 8] =
    ["apikey", "authorization", "credentials", "env", "headers", "password", "secret", "token"];
/// How the keys of Anthropic, OpenAI, Google, GitHub, GitLab, npm and PyPI begin.
const KEY_PREFIXES: [&str; 13] = [
    "sk-ant-",
    "sk-proj-",
    "sk-svcacct-",
    "sk-admin-",
    "AIza",
    "ya29.",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "npm_",
    "pypi-AgE",
];
/// Both are lengths after the prefix.
const MIN_KEY_LEN: usize = 20;
const GOOGLE_KEY_LEN: usize = 35;

/// Whether any name in the path is one that credentials usually have.
pub fn is_credential(path: &Path) -> bool {
    let matches = |name: &[u8], pattern: &str| {
        gix_glob::wildmatch(pattern.into(), name.into(), gix_glob::wildmatch::Mode::IGNORE_CASE)
    };
    path.iter().any(|name| FILES.iter().any(|it| matches(name.as_encoded_bytes(), it)))
}

/// Whether a setting's name is like `apiKey`, `bearer_token` or `env`.
pub fn is_secret_setting(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(['_', '-'], "");
    SETTINGS.iter().any(|it| name.ends_with(it))
}

/// Overwrites the sandbox's own keys, whatever they look like.
pub fn mask_values(text: &mut [u8], keys: &[String]) {
    for key in keys {
        let starts: Vec<_> = memchr::memmem::find_iter(text, key).collect();
        starts.into_iter().for_each(|start| text[start..start + key.len()].fill(b'*'));
    }
}

/// Overwrites what looks like a well-known key. A transcript has one if the agent ever printed it.
pub fn mask_keys(text: &mut [u8]) {
    let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    for prefix in KEY_PREFIXES {
        let finder = memchr::memmem::Finder::new(prefix);
        let mut at = 0;
        while let Some(found) = finder.find(&text[at..]) {
            let start = at + found + prefix.len();
            at = start + text[start..].iter().take_while(is_part).count();
            let key = &mut text[start..at];
            // A name such as npm_config_update_notifier has letters of one case.
            let is_mixed =
                key.iter().any(u8::is_ascii_uppercase) && key.iter().any(u8::is_ascii_lowercase);
            // Google's prefix also turns up by chance, in the base64 of a transcript's images.
            let has_length = if prefix == "AIza" {
                key.len() == GOOGLE_KEY_LEN
            } else {
                key.len() >= MIN_KEY_LEN
            };
            if has_length && is_mixed {
                key.fill(b'*');
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_masked_and_base64_is_not() {
        let masked = |text: &str| {
            let mut bytes = text.as_bytes().to_vec();
            mask_keys(&mut bytes);
            String::from_utf8(bytes).unwrap()
        };
        let (tail, stars) = ("aB3-_".repeat(7), "*".repeat(35));
        for prefix in KEY_PREFIXES {
            assert_eq!(masked(&format!("\\n{prefix}{tail}\"")), format!("\\n{prefix}{stars}\""));
        }
        for text in [&format!("xAIza{}+", "aB3".repeat(20)), "sk-ant-", "ghp_aB"] {
            assert_eq!(masked(text), text);
        }
    }
}
