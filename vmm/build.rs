//! Compiles the seccomp policy, so that start-up only has to load it.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use serde_json::{Value, json};

const POLICY: &str = "../resources/seccomp/x86_64.policy";
const THREADS: [&str; 8] = [
    "api", "control", "device", "disk", "memory", "net", "socket", "vcpu",
];

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={POLICY}");
    let sections = parse(&fs::read_to_string(POLICY)?)?;
    let mut filters = json!({
        "no_clone3": {
            "mismatch_action": "allow",
            "match_action": {"errno": 38},
            "filter": [{"syscall": "clone3"}],
        }
    });
    for name in THREADS {
        let rules = &sections[name];
        filters[name] =
            json!({"mismatch_action": "trap", "match_action": "allow", "filter": rules});
    }
    let text = filters.to_string();
    let programs =
        seccompiler::compile_from_json(text.as_bytes(), seccompiler::TargetArch::x86_64)?;

    let mut code = String::new();
    for (name, program) in BTreeMap::from_iter(programs) {
        writeln!(
            code,
            "const {}: &[sock_filter] = &{program:?};",
            name.to_uppercase()
        )?;
    }
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("filters.rs"),
        code,
    )?)
}

/// Each section's rules, in seccompiler's JSON form.
fn parse(policy: &str) -> Result<BTreeMap<String, Vec<Value>>> {
    let mut sections = BTreeMap::<String, Vec<Value>>::new();
    let mut current = "";
    for line in policy.lines() {
        let line = line.split('#').next().unwrap_or_default();
        let words: Vec<_> = line
            .split([' ', '[', ']', ':'])
            .filter(|word| !word.is_empty())
            .collect();
        let Some((first, rest)) = words.split_first() else {
            continue;
        };
        let rules = if line.starts_with('[') {
            current = first;
            rest.iter()
                .flat_map(|included| sections[*included].clone())
                .collect()
        } else if rest.is_empty() {
            vec![json!({"syscall": first})]
        } else {
            let conditions: Vec<_> = rest
                .iter()
                .map(|word| condition(word))
                .collect::<Result<_>>()?;
            vec![json!({"syscall": first, "args": conditions})]
        };
        let section = sections.entry(current.into()).or_default();
        for rule in rules {
            if !section.contains(&rule) {
                section.push(rule);
            }
        }
    }
    Ok(sections)
}

fn condition(word: &str) -> Result<Value> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let (argument, value) = word.split_once('=').ok_or(format!("{word:?} has no '='"))?;
    let (index, op) = match argument.split_once('&') {
        Some((index, mask)) => (index, json!({"masked_eq": number(mask)?})),
        None => (argument, json!("eq")),
    };
    Ok(json!({"index": number(index)?, "type": "dword", "op": op, "val": number(value)?}))
}
