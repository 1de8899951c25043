//! Refuses a pattern in the configuration that cannot do what it seems to.

use anyhow::{Result, bail, ensure};
use glob::Pattern;

use super::{HidePatterns, OPTIONS, Rule, spelling};

const WILDCARDS: [char; 4] = ['*', '?', '[', ']'];

impl HidePatterns {
    /// Checks a pattern, and then adds it to the end of the list.
    pub fn push_checked(&mut self, pattern: &str) -> Result<()> {
        spelling::check(pattern.trim())?;
        let rule = Rule::parse(pattern)?;
        if rule.is_exception {
            self.check_exception(&rule)?;
        } else if let Some(exception) = self.0.iter().find(|it| it.is_overruled_by(&rule)) {
            let (exception, rule) = (&exception.text, &rule.text);
            bail!(
                "{exception:?} can never apply, since the last match wins; put it after {rule:?}"
            );
        }
        self.0.push(rule);
        Ok(())
    }

    fn check_exception(&self, exception: &Rule) -> Result<()> {
        let (text, len) = (&exception.text, exception.names.len());
        for folder in (1..len + usize::from(exception.is_recursive)).map(|it| exception.prefix(it))
        {
            let last = self.0.iter().rfind(|rule| match rule.is_exception {
                true => rule.is_recursive || rule.overlaps(&folder),
                false => rule.includes(&folder),
            });
            if let Some(rule) = last.filter(|rule| !rule.is_exception) {
                let contents =
                    format!("{}/*", rule.text.trim_end_matches("/**").trim_end_matches('/'));
                bail!(
                    "{text:?} can never apply, since {:?} hides its whole folder; write \
                     {contents:?} for that one",
                    rule.text
                );
            }
        }
        let mut earlier = self.0.iter().filter(|rule| !rule.is_exception);
        ensure!(
            earlier.any(|rule| exception.is_recursive || rule.overlaps(exception)),
            "{text:?} can never apply, since no pattern before it hides that name; put it after \
             the one that does, or write {:?} for the files in a folder",
            format!("{}/**", text.trim_end_matches("/**").trim_end_matches('/'))
        );
        Ok(())
    }
}

impl Rule {
    /// The rule for the folder that its first `len` names lead to.
    fn prefix(&self, len: usize) -> Self {
        Self { names: self.names[..len].to_vec(), ..self.clone() }
    }

    fn is_overruled_by(&self, later: &Self) -> bool {
        self.is_exception && !self.is_recursive && later.includes(self)
    }

    /// False only if no path can match both.
    fn overlaps(&self, other: &Self) -> bool {
        let has_room = |a: &Self, b: &Self| !a.is_anchored || a.names.len() >= b.names.len();
        has_room(self, other) && has_room(other, self) && self.pairs(other).all(names_overlap)
    }

    /// True only if every path that matches `other` matches this rule too.
    fn includes(&self, other: &Self) -> bool {
        let (len, other_len) = (self.names.len(), other.names.len());
        let fits =
            if self.is_anchored { other.is_anchored && len == other_len } else { len <= other_len };
        fits && self.pairs(other).all(name_includes)
    }

    /// The names of both rules, from the last.
    fn pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Pattern, &'a Pattern)> {
        self.names.iter().rev().zip(other.names.iter().rev())
    }
}

fn is_literal(pattern: &Pattern) -> bool {
    !pattern.as_str().contains(WILDCARDS)
}

fn names_overlap((a, b): (&Pattern, &Pattern)) -> bool {
    if is_literal(a) || is_literal(b) {
        let (literal, other) = if is_literal(a) { (a, b) } else { (b, a) };
        return other.matches_with(literal.as_str(), OPTIONS);
    }
    // What stands before the first wildcard must agree, and so must what follows the last.
    let [a, b] = [a, b].map(|it| it.as_str().bytes());
    let agree = |a: &mut dyn Iterator<Item = u8>, b: &mut dyn Iterator<Item = u8>| {
        let is_plain = |byte: u8| !WILDCARDS.contains(&byte.into());
        a.zip(b)
            .take_while(|&(a, b)| is_plain(a) && is_plain(b))
            .all(|(a, b)| a.eq_ignore_ascii_case(&b))
    };
    agree(&mut a.clone(), &mut b.clone()) && agree(&mut a.rev(), &mut b.rev())
}

fn name_includes((wide, narrow): (&Pattern, &Pattern)) -> bool {
    // Where only a star can match a wildcard, the narrow pattern can be taken for a name.
    let is_simple = !wide.as_str().contains(['?', '[']) && !narrow.as_str().contains('[');
    wide == narrow
        || ((is_literal(narrow) || is_simple) && wide.matches_with(narrow.as_str(), OPTIONS))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tests::names;
    use super::*;

    fn check(patterns: &[&str]) -> Result<()> {
        let mut hidden = HidePatterns::default();
        patterns.iter().try_for_each(|pattern| hidden.push_checked(pattern))
    }

    #[test]
    fn an_exception_that_can_never_apply_is_refused() {
        for (patterns, advice) in [
            (&["!ca.pem"][..], "put it after the one that does"),
            (&["!ca.pem", "*.pem"], "put it after the one that does"),
            (&[".env", "!.env.example"], "put it after the one that does"),
            (&["*.pem", "!*.crt"], "put it after the one that does"),
            (&["*.pem", "!tests/"], r#"write "!tests/**""#),
            (&["*.pem", "!ca*.pem", "c*"], r#"put it after "c*""#),
            (&["keys/", "!keys/README"], r#"write "keys/*""#),
            (&["keys/**", "*.pem", "!/w/keys/a/**"], r#"write "keys/*""#),
        ] {
            let error = check(patterns).unwrap_err().to_string();
            assert!(error.contains("can never apply") && error.contains(advice), "{error}");
        }
    }

    #[test]
    fn an_exception_that_can_apply_is_taken() {
        for patterns in [
            &[".env*", "!.env.example"][..],
            &["*.pem", "!test*", "!/w/ca.pem", "!venv/**", "tests/real.pem"],
            &["keys/*", "!keys/README", "!keys/public", "!keys/*.pub"],
            &["key*", "!keys", "*.pem", "!keys/ca.pem"],
        ] {
            check(patterns).unwrap();
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

        #[test]
        fn comparing_patterns_agrees_with_matching_them(
            texts in prop::array::uniform2(r"/?(a|b|\*a|b\*|\?|\[ab\]){1,2}(/(a|\*|\?))?"),
            path in "[ab]{1,3}(/[ab]{1,2}){0,2}",
        ) {
            let [Ok(one), Ok(other)] = texts.map(|it| Rule::parse(&it)) else { return Ok(()) };
            let matches = [&one, &other].map(|rule| rule.matches(names(&path)));
            prop_assert!(one.overlaps(&other) || matches != [true, true]);
            prop_assert!(!one.includes(&other) || matches != [false, true]);
        }

        #[test]
        fn any_text_is_taken_or_refused_in_one_line(text in r"[\]\[aé!/.*{}(),|\\$~^ #:+\n]{0,12}") {
            prop_assert!(check(&["*", &text]).err().is_none_or(|it| !it.to_string().contains('\n')));
        }
    }
}
