//! Puts a binary search in front of seccompiler's output, which tries each call in turn.
//!
//! When the kernel loads a filter it runs it once for every system call there is, to cache the
//! verdicts. So the length of the path to a verdict counts some hundreds of times in a start.

use seccompiler::sock_filter;
use serde_json::{Value, json};

use crate::Result;

const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_AT_LEAST: u16 = 0x35;
/// Up to this many calls are tried in turn.
const LEAF_CALLS: usize = 12;

/// A filter that allows what `rules` allow, for an accumulator that holds the call's number.
///
/// Every path ends in a whole filter of seccompiler's for some of the rules. So a mistake here
/// could forbid a call, but could not allow one.
pub fn bisect(rules: &[Value]) -> Result<Vec<sock_filter>> {
    let numbered = rules.iter().map(|rule| Ok((number(rule)?, rule.clone())));
    let mut rules = numbered.collect::<Result<Vec<_>>>()?;
    rules.sort_by_key(|(number, _)| *number);
    search(&Vec::from_iter(rules.chunk_by(|a, b| a.0 == b.0)))
}

/// Each of `calls` is the rules of one call, with its number. They are in order.
fn search(calls: &[&[(u32, Value)]]) -> Result<Vec<sock_filter>> {
    if calls.len() <= LEAF_CALLS {
        return compile(&Vec::from_iter(
            calls.concat().into_iter().map(|(_, rule)| rule),
        ));
    }
    let (low, high) = calls.split_at(calls.len() / 2);
    let (first_high, low, high) = (high[0][0].0, search(low)?, search(high)?);
    let jump = |code, jf, k| sock_filter { code, jt: 0, jf, k };
    // Only a jump without a condition reaches further than 255 ahead.
    let fork = vec![
        jump(JUMP_IF_AT_LEAST, 1, first_high),
        jump(JUMP, 0, low.len() as u32),
    ];
    Ok([fork, low, high].concat())
}

/// seccompiler's own filter for `rules`.
pub fn compile(rules: &[Value]) -> Result<Vec<sock_filter>> {
    let filter = json!({"mismatch_action": "trap", "match_action": "allow", "filter": rules});
    let text = json!({"filter": filter}).to_string();
    let programs =
        seccompiler::compile_from_json(text.as_bytes(), seccompiler::TargetArch::x86_64)?;
    Ok(programs.into_values().flatten().collect())
}

/// seccompiler keeps its table of calls to itself. Its filter compares the architecture first, and
/// then the call's number.
fn number(rule: &Value) -> Result<u32> {
    let program = compile(std::slice::from_ref(rule))?;
    let mut comparisons = program.iter().filter(|it| it.code == JUMP_IF_EQUAL);
    Ok(comparisons.nth(1).ok_or("a filter compares no number")?.k)
}
