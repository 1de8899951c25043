//! Refuses a pattern that is written in another syntax, and so would match nothing.

use anyhow::{Result, bail, ensure};

/// The most alternatives that a message lists.
const MAX_SUGGESTIONS: usize = 8;
const MAX_LEN: usize = 4095;
const SEPARATORS: [char; 4] = [',', ';', '|', '\n'];

/// A character in brackets stands for itself, so each of these spellings has a way out.
pub fn check(text: &str) -> Result<()> {
    ensure!(text.len() <= MAX_LEN, "a pattern of `hide` has at most {MAX_LEN} bytes");
    let (sign, body) = text.split_at(text.starts_with('!').into());
    let plain = mask_classes(body);
    let Some((fault, mut right)) = mistake(body, &plain, !sign.is_empty()) else { return Ok(()) };
    right.retain(|it| !it.is_empty());
    right.truncate(MAX_SUGGESTIONS);
    let signed = |it: &String| if it.starts_with('!') { it.clone() } else { format!("{sign}{it}") };
    let quoted: Vec<_> = right.iter().map(|it| format!("{:?}", signed(it))).collect();
    if quoted.is_empty() {
        bail!("{text:?} {fault}; write it like \".env\" or \"*.pem\"");
    }
    let literal = escape(body, &plain);
    let is_name_too = literal != body
        && !body.starts_with([' ', '!'])
        && body.contains([' ', ',', '{', '(', '$'])
        && !body.contains(['*', '\\', '^', '/', '#']);
    let or = match is_name_too {
        true => format!(", or {:?} for a file of that very name", signed(&literal)),
        false => String::new(),
    };
    bail!("{text:?} {fault}; write {}{or}", quoted.join(", "))
}

/// What is wrong, and the patterns that were probably meant.
fn mistake(body: &str, plain: &str, is_exception: bool) -> Option<(&'static str, Vec<String>)> {
    let one = |fault, right: &str| Some((fault, vec![right.to_owned()]));
    let (first, rest) = body.split_once('/').unwrap_or((body, ""));
    let is_quote = |c| matches!(c, '"' | '\'' | '`');
    if body.starts_with(['!', ' ']) {
        return one("has more than a ! before its name", body.trim_start_matches(['!', ' ']));
    }
    if body.starts_with("# ") || plain.contains(" #") {
        return one("has a comment inside its quotes", body.split('#').next()?.trim());
    }
    if plain.starts_with(is_quote) || plain.ends_with(is_quote) {
        return one("has quotes inside its quotes", body.trim_matches(is_quote));
    }
    if first == "~" || (first.starts_with('~') && !rest.is_empty() && !first.contains('*')) {
        return one("begins with ~, which is not expanded", rest);
    }
    if plain.split('/').any(is_variable) {
        let after = body.rsplit('/').take_while(|name| !is_variable(name)).collect::<Vec<_>>();
        let after: Vec<_> = after.into_iter().rev().collect();
        return one("has a variable, which is not expanded", &after.join("/"));
    }
    if is_regex(body, plain) {
        let glob = body.trim_start_matches('^').trim_end_matches('$').replace("\\.", "\0");
        let glob = glob.replace(".*", "*").replace(".+", "*").replace("]+", "]*");
        let right = alternatives(&glob.replace('\0', "."));
        let right = right.into_iter().filter(|it| !it.contains('\\')).collect();
        return Some(("is a regular expression, and not a shell pattern", right));
    }
    if plain.contains('\\') {
        let right = body.replace("\\ ", " ").replace('\\', "/");
        return one("has a backslash, which neither separates names nor escapes", &right);
    }
    if plain.contains(['{', '}']) {
        return Some(("has braces, which are not expanded", alternatives(body)));
    }
    let is_extended = ["@(", "+(", "*(", "?(", "!("].iter().any(|it| plain.contains(it));
    if is_extended || (plain.contains('(') && plain.contains('|')) {
        let is_plain_choice = !is_extended || plain.contains("@(");
        let right = is_plain_choice.then(|| alternatives(&body.replace("@(", "(")));
        return Some(("has a group, which is not expanded", right.unwrap_or_default()));
    }
    if plain.contains(SEPARATORS) || is_list_of_words(plain) {
        let items = body.split(|c: char| SEPARATORS.contains(&c) || c.is_whitespace());
        return Some(("is a list in one string", items.map(str::to_owned).collect()));
    }
    if body.contains("[^") {
        return one("has [^, which does not negate", &body.replace("[^", "[!"));
    }
    if body.contains("[[:") {
        let right = body
            .replace("[:digit:]", "0-9")
            .replace("[:alpha:]", "a-z")
            .replace("[:alnum:]", "a-z0-9");
        return one(
            "has a named class, and there are none",
            if right.contains("[[:") { "" } else { &right },
        );
    }
    if let Some(name) =
        body.strip_prefix('/').map(|it| it.trim_end_matches("/**").trim_matches('/'))
        && !name.is_empty()
        && !name.contains('/')
        && !(is_exception && body.ends_with("/**"))
    {
        let fault = "starts at the container's /, not at a mount's, and so matches nothing";
        return one(fault, name);
    }
    if is_exception && first == "." {
        let fault = "would match in every folder, in spite of its ./";
        return one(fault, &format!("/workspace/{rest}"));
    }
    None
}

/// The pattern with each byte of a class, such as `[a-z]`, replaced by an underscore.
fn mask_classes(pattern: &str) -> String {
    let (mut masked, mut rest) = (String::new(), pattern);
    while let Some((before, class)) = rest.split_once('[') {
        // A class has at least one character, which may be a bracket.
        let skipped = if class.starts_with('!') { 2 } else { 1 };
        let Some((end, _)) = class.char_indices().skip(skipped).find(|it| it.1 == ']') else {
            break;
        };
        masked += before;
        masked += &"_".repeat(end + 2);
        rest = &class[end + 1..];
    }
    masked + rest
}

/// The pattern with brackets around each character that [`check`] could take for syntax.
fn escape(body: &str, plain: &str) -> String {
    let is_syntax = |at: usize| b" ,;|{}()$".contains(&plain.as_bytes()[at]);
    body.char_indices()
        .map(|(at, c)| if is_syntax(at) { format!("[{c}]") } else { c.into() })
        .collect()
}

/// `.*` alone tells nothing, since it is the shell's pattern for dot files too.
fn is_regex(body: &str, plain: &str) -> bool {
    let has_escaped_dot =
        plain.starts_with("\\.") || (plain.contains("\\.") && plain.contains(['*', '(']));
    plain.starts_with('^')
        || plain.ends_with('$')
        || plain.contains(".+")
        || plain.strip_prefix(".*").is_some_and(|rest| rest.ends_with(".*"))
        || body.contains("]+")
        || has_escaped_dot
}

fn is_variable(name: &str) -> bool {
    let begins_name = |c: char| c.is_ascii_alphabetic() || matches!(c, '{' | '(');
    name.split('$').skip(1).any(|after| after.starts_with(begins_name))
        || (name.len() > 2 && name.starts_with('%') && name.ends_with('%'))
}

/// Tells `.env *.pem` and `id_rsa id_dsa` from a name such as `Login Data` or `my keys/*.txt`.
fn is_list_of_words(plain: &str) -> bool {
    let words: Vec<_> = plain.split_whitespace().collect();
    let ends_pattern = |word: &str| {
        let name = word.rsplit('/').next().unwrap_or(word);
        name.is_empty() || name.contains(['.', '*']) || name.trim_matches('_').contains('_')
    };
    words.windows(2).any(|it| ends_pattern(it[0]) || it[1].starts_with(['.', '*', '!', '/', '~']))
}

/// Expands `{a,b}` and `(a|b)`, as far as a message can show.
fn alternatives(pattern: &str) -> Vec<String> {
    let (mut done, mut waiting) = (Vec::new(), vec![pattern.to_owned()]);
    while let Some(next) = waiting.pop().filter(|_| done.len() < MAX_SUGGESTIONS) {
        let group = next.split_once(['}', ')']).and_then(|(head, after)| {
            head.rsplit_once(['{', '(']).map(|(before, items)| (before, items, after))
        });
        match group {
            Some((before, items, after)) => {
                let items: Vec<_> = items.split([',', '|']).take(MAX_SUGGESTIONS).collect();
                waiting
                    .extend(items.iter().rev().map(|it| format!("{before}{}{after}", it.trim())));
            }
            None => done.push(next.replace(['{', '}'], "")),
        }
    }
    done
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_refused_with_what_was_meant() {
        for (pattern, right) in [
            ("*.{pem,key}", r#""*.pem", "*.key""#),
            ("!{a,b}*{c,d}", r#""!a*c", "!a*d", "!b*c", "!b*d""#),
            ("*.(pem|key)", r#""*.pem", "*.key""#),
            ("*.@(pem|key)", r#""*.pem", "*.key""#),
            (".env, *.pem", r#"".env", "*.pem""#),
            (".env *.pem", r#"".env", "*.pem""#),
            ("*.pem;!ca.pem", r#""*.pem", "!ca.pem""#),
            (
                "id_rsa id_dsa",
                r#""id_rsa", "id_dsa", or "id_rsa[ ]id_dsa" for a file of that very name"#,
            ),
            ("~/.ssh", r#"".ssh""#),
            ("~me/.aws/credentials", r#"".aws/credentials""#),
            ("%USERPROFILE%/.ssh", r#"".ssh""#),
            ("${PWD}/*.pem", r#""*.pem""#),
            ("$HOME/.ssh/*", r#"".ssh/*""#),
            (r"^\.env$", r#"".env""#),
            (r".*\.(pem|key)$", r#""*.pem", "*.key""#),
            (r"\.env", r#"".env""#),
            (".*secret.*", r#""*secret*""#),
            ("key[0-9]+", r#""key[0-9]*""#),
            (r"config\*.key", r#""config/*.key""#),
            (r"config\.env", r#""config/.env""#),
            ("key[^a]", r#""key[!a]""#),
            ("key[[:digit:]]", r#""key[0-9]""#),
            ("'.env'", r#"".env""#),
            (".env # keys", r#"".env""#),
            ("! ca.pem", r#""!ca.pem""#),
            ("/.env", r#"".env""#),
            ("/secrets/**", r#""secrets""#),
            ("!./ca.pem", r#""!/workspace/ca.pem""#),
        ] {
            let error = check(pattern).expect_err(pattern).to_string();
            assert!(error.ends_with(&format!("; write {right}")), "{error}");
        }
    }

    #[test]
    fn an_unusual_name_is_no_mistake() {
        for pattern in [
            ".*",
            ".env.*",
            ".*.swp",
            "*~",
            "~$*.docx",
            "#*#",
            "Login Data",
            "my keys/*.txt",
            "a[,]b",
            "[{]a[}]",
            "[$]HOME",
            "key(1).pem",
            "c++",
            "a_+b",
            "./.env",
            "/w/.env",
            "[!a]b",
            "!/w/**",
        ] {
            check(pattern).unwrap();
        }
    }
}
