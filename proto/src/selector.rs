//! Label selectors, as kubectl's `-l` writes them.

use std::{collections::BTreeMap, str::FromStr};

use crate::names::{InvalidName, LabelKey, LabelValue};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Selector(Vec<Term>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Term {
    key: LabelKey,
    /// `None` asks only that the label exists.
    values: Option<Vec<LabelValue>>,
    negated: bool,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|term| {
            let is_listed = |value: &String| term.values.as_ref().is_none_or(|all| all.iter().any(|v| **v == **value));
            labels.get(&*term.key).is_some_and(is_listed) != term.negated
        })
    }
}

impl FromStr for Selector {
    type Err = InvalidName;
    fn from_str(text: &str) -> Result<Self, InvalidName> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let terms = text.split(|c| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        });
        terms.map(|term| parse_term(term.trim())).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_term(text: &str) -> Result<Term, InvalidName> {
    let malformed =
        || InvalidName::new(text, "selector", "write KEY, !KEY, KEY=V, KEY!=V, KEY in (A,B) or KEY notin (A,B)");
    let (key, values, negated) = if let Some((head, list)) = text.split_once('(') {
        let values = list.strip_suffix(')').ok_or_else(malformed)?.split(',').collect();
        match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, "in"] => (key, Some(values), false),
            [key, "notin"] => (key, Some(values), true),
            _ => return Err(malformed()),
        }
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, Some(vec![value]), true)
    } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (key, Some(vec![value]), false)
    } else {
        text.strip_prefix('!').map_or((text, None, false), |key| (key, None, true))
    };
    let values = values.map(|all: Vec<&str>| all.iter().map(|value| value.trim().parse()).collect()).transpose()?;
    Ok(Term { key: key.trim().parse()?, values, negated })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    #[test]
    fn means_what_kubectl_means() {
        let labels = BTreeMap::from([("rack".into(), "a".into()), ("role".into(), String::new())]);
        for (text, expected) in [
            ("", true),
            ("rack=a", true),
            ("rack == a, role", true),
            ("rack!=a", false),
            ("zone!=a", true),
            ("rack in (b, a),!zone", true),
            ("rack notin (a,b)", false),
            ("zone notin (a)", true),
            ("role=", true),
            ("zone=", false),
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().matches(&labels), expected, "{text}");
        }
        for text in ["rack in a", "rack in (a", "a,,b", "=a", "a=b=c", "rack on (a)"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn any_terms_in_any_spelling_select_what_all_of_them_mean() {
        let mut random = StdRng::seed_from_u64(1);
        let (keys, values) = (["a", "in", "x.test/notin"], ["", "x", "in", "y-1"]);
        for _ in 0..2000 {
            let labels: BTreeMap<_, _> = (0..random.random_range(0..5))
                .map(|_| {
                    (keys.choose(&mut random).unwrap().to_string(), values.choose(&mut random).unwrap().to_string())
                })
                .collect();
            let (mut terms, mut expected) = (Vec::new(), true);
            for _ in 0..random.random_range(1..4) {
                let (key, gap) = (keys.choose(&mut random).unwrap(), ["", " ", "\t "].choose(&mut random).unwrap());
                let [one, other] = [(); 2].map(|()| values.choose(&mut random).unwrap());
                let is = |value: &str| labels.get(*key).is_some_and(|own| own == value);
                let forms = [
                    (key.to_string(), labels.contains_key(*key)),
                    (format!("!{gap}{key}"), !labels.contains_key(*key)),
                    (format!("{key}{gap}={gap}{one}"), is(one)),
                    (format!("{key}=={gap}{one}"), is(one)),
                    (format!("{key}{gap}!={one}"), !is(one)),
                    (format!("{key} in{gap}({one},{gap}{other})"), is(one) || is(other)),
                    (format!("{key} notin ({gap}{one}{gap},{other})"), !is(one) && !is(other)),
                ];
                let (term, holds) = forms.choose(&mut random).unwrap();
                terms.push(format!("{gap}{term}{gap}"));
                expected &= holds;
            }
            assert_eq!(terms.join(",").parse::<Selector>().unwrap().matches(&labels), expected, "{terms:?} {labels:?}");
        }
    }
}
