//! The settings that a guest's repository takes over from the owner's: those that name no program,
//! no path of the host's and no credential.

use bstr::{BStr, ByteSlice};

/// By section, in lower case.
const HARMLESS: [(&str, &[&str]); 12] = [
    (
        "core",
        &[
            "autocrlf",
            "eol",
            "filemode",
            "ignorecase",
            "repositoryformatversion",
            "safecrlf",
            "sparsecheckout",
            "sparsecheckoutcone",
            "symlinks",
            "whitespace",
        ],
    ),
    ("branch", &["merge", "pushremote", "rebase", "remote"]),
    ("extensions", &["objectformat", "partialclone"]),
    ("fetch", &["prune"]),
    ("index", &["sparse", "version"]),
    ("init", &["defaultbranch"]),
    ("merge", &["conflictstyle", "ff"]),
    ("pull", &["ff", "rebase"]),
    ("push", &["default"]),
    ("remote", &["fetch", "partialclonefilter", "promisor", "pushurl", "url"]),
    ("submodule", &["active", "url"]),
    ("user", &["email", "name"]),
];

/// The copies have the sizes and times of modification that the owner's index knows, but other
/// inodes. Without these settings, the guest's first `git status` would read every file.
const OWN: &str = "[core]\n\tbare = false\n\tcheckStat = minimal\n\ttrustctime = false\n";

/// The text of the guest's `config`. Of the `global` settings it has only the name and address.
pub fn for_guest(global: &[gix_config::File], owners: &gix_config::File) -> Vec<u8> {
    let mut text = OWN.as_bytes().to_vec();
    let identity = global.iter().flat_map(|it| it.sections_by_name("user").into_iter().flatten());
    for section in identity.chain(owners.sections()) {
        let name = section.header().name().to_ascii_lowercase();
        let Some((name, keys)) = HARMLESS.iter().find(|(known, _)| known.as_bytes() == name) else {
            continue;
        };
        let subsection = section.header().subsection_name();
        let subsection = subsection.map(|it| [b" ", &quote(&without_account(it))[..]].concat());
        text.extend([b"[", name.as_bytes(), &subsection.unwrap_or_default(), b"]\n"].concat());
        for key in *keys {
            let is_bare = section.value_implicit(key) == Some(None);
            for value in if is_bare { vec!["true".into()] } else { section.values(key) } {
                let value = quote(&without_account(value.as_ref()));
                text.extend([b"\t", key.as_bytes(), b" = ", &value, b"\n"].concat());
            }
        }
    }
    text
}

/// A URL may have a token as its user, its password or its query. SSH needs its user.
fn without_account(value: &BStr) -> Vec<u8> {
    let Some((scheme, rest)) = value.split_once_str("://") else { return value.to_vec() };
    let (account, place) = rest.rsplit_once_str("@").unwrap_or((b"", rest));
    let user = account.split_str(":").next().filter(|it| scheme == b"ssh" && !it.is_empty());
    let user = user.map(|user| [user, b"@"].concat()).unwrap_or_default();
    [scheme, b"://", &user, place.split_str("?").next().unwrap_or_default()].concat()
}

fn quote(value: &[u8]) -> Vec<u8> {
    let escaped = value.replace("\\", "\\\\").replace("\"", "\\\"").replace("\n", "\\n");
    [b"\"", &escaped[..], b"\""].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_no_program_and_no_credential() {
        let owners = r#"[core]
            fsmonitor = SECRET
            hooksPath = /SECRET
            FileMode
        [remote "or\"igin"]
            url = https://SECRET:SECRET@git.test/a.git?token=SECRET
            pushurl = ssh://git:SECRET@git.test/a.git
            fetch = +refs/heads/*:refs/remotes/origin/*
            uploadpack = SECRET
        [branch "main"]
            remote = https://SECRET@git.test/a.git
        [http]
            extraheader = SECRET
        [credential]
            helper = SECRET
        [include]
            path = SECRET
        [user]
            name = "A \"B\"\n[alias]"
            signingkey = SECRET"#;
        let global = "[user]\nname = Other\nemail = a@git.test\n[remote \"SECRET\"]\nurl = x";
        let text = for_guest(&[global.parse().unwrap()], &owners.parse().unwrap());
        let text = String::from_utf8(text).unwrap();
        assert!(!text.contains("SECRET"), "{text}");
        let guests: gix_config::File = text.parse().unwrap();
        assert_eq!(guests.string("remote.or\"igin.url").unwrap(), "https://git.test/a.git");
        assert_eq!(guests.string("remote.or\"igin.pushurl").unwrap(), "ssh://git@git.test/a.git");
        assert_eq!(guests.string("user.name").unwrap(), "A \"B\"\n[alias]");
        assert_eq!(guests.string("user.email").unwrap(), "a@git.test");
        assert_eq!(guests.string("core.filemode").unwrap(), "true");
    }
}
