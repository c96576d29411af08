//! Compiles the seccomp policy, so that start-up only has to load it.

mod bisect;
mod shorten;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use seccompiler::sock_filter;
use serde_json::{Value, json};

const POLICY: &str = "../resources/seccomp/x86_64.policy";
const THREADS: [&str; 13] = [
    "api",
    "control",
    "device",
    "disk",
    "memory",
    "migration",
    "net",
    "snapshot",
    "socket",
    "timer",
    "vcpu",
    "vcpu_with_chipset",
    "vnc",
];

/// Answers `clone3` with ENOSYS, so that the C library uses `clone`, whose flags a filter can see.
/// seccompiler has one action for all calls, and a second filter would slow the start.
const REFUSE_CLONE3: [sock_filter; 3] = [
    // Load the call's number; unless it is clone3, skip one; return the error.
    sock_filter {
        code: 0x20,
        jt: 0,
        jf: 0,
        k: 0,
    },
    sock_filter {
        code: 0x15,
        jt: 0,
        jf: 1,
        k: 435,
    },
    sock_filter {
        code: 0x06,
        jt: 0,
        jf: 0,
        k: 0x5_0000 | 38,
    },
];

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={POLICY}");
    let sections = parse(&fs::read_to_string(POLICY)?)?;
    let (mut code, mut pairs) = (String::new(), String::new());
    for thread in THREADS {
        let (name, rules) = (thread.to_uppercase(), &sections[thread]);
        let whole = [&REFUSE_CLONE3[..], &bisect::compile(rules)?].concat();
        let short = shorten::shorten([&REFUSE_CLONE3[..], &bisect::bisect(rules)?].concat());
        writeln!(code, "const {name}: &[sock_filter] = &{short:?};")?;
        writeln!(pairs, "({name}, &{whole:?}),")?;
    }
    writeln!(code, "#[cfg(test)]")?;
    writeln!(
        code,
        "const SHORT_AND_WHOLE: &[(&[sock_filter], &[sock_filter])] = &[{pairs}];"
    )?;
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
