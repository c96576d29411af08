//! Cuts seccompiler's output to about one instruction for each rule. The time that the kernel takes
//! to load a filter follows its length.

use std::collections::BTreeSet;

use seccompiler::sock_filter;

const CLASS: u16 = 0x07;
/// Without a condition's bits, a jump is always taken.
const JUMP: u16 = 0x05;
const RETURN: u16 = 0x06;
const LOAD: u16 = 0x20;

/// A conditional jump reaches only 255 ahead, so each round may bring more within reach.
pub fn shorten(mut program: Vec<sock_filter>) -> Vec<sock_filter> {
    loop {
        let len = program.len();
        skip_repeated_loads(&mut program);
        share_returns(&mut program);
        program = follow_jumps(&program);
        if program.len() == len {
            return program;
        }
    }
}

fn goto(skip: usize) -> sock_filter {
    sock_filter {
        code: JUMP,
        jt: 0,
        jf: 0,
        k: skip as u32,
    }
}

/// Jumps only go forwards.
fn successors(program: &[sock_filter], at: usize) -> Vec<usize> {
    let sock_filter { code, jt, jf, k } = program[at];
    match code & CLASS {
        RETURN => vec![],
        JUMP if code == JUMP => vec![at + 1 + k as usize],
        JUMP => vec![at + 1 + usize::from(jt), at + 1 + usize::from(jf)],
        _ => vec![at + 1],
    }
}

fn skip_repeated_loads(program: &mut [sock_filter]) {
    // For each way into an instruction, the field that the accumulator holds, if it holds one.
    let mut arrivals = vec![BTreeSet::new(); program.len()];
    arrivals[0].insert(None);
    for at in 0..program.len() {
        let sock_filter { code, k, .. } = program[at];
        let held = match code {
            LOAD => BTreeSet::from([Some(k)]),
            _ if code & CLASS == JUMP => arrivals[at].clone(),
            _ => BTreeSet::from([None]),
        };
        if code == LOAD && arrivals[at] == held {
            program[at] = goto(0);
        }
        for next in successors(program, at) {
            arrivals[next].extend(&held);
        }
    }
}

fn share_returns(program: &mut [sock_filter]) {
    for at in 0..program.len() {
        if program[at].code == RETURN
            && let Some(skip) = program[at + 1..]
                .iter()
                .rposition(|later| *later == program[at])
        {
            program[at] = goto(skip);
        }
    }
}

/// Sends each jump to where it ends up, and drops what nothing reaches any more.
fn follow_jumps(program: &[sock_filter]) -> Vec<sock_filter> {
    let targets = |at: usize| {
        let reach = match program[at].code {
            JUMP => usize::MAX,
            code if code & CLASS == JUMP => u8::MAX.into(),
            _ => 0,
        };
        let follow = |mut to: usize| {
            while program[to].code == JUMP && to + program[to].k as usize - at <= reach {
                to += 1 + program[to].k as usize;
            }
            to
        };
        Vec::from_iter(successors(program, at).into_iter().map(follow))
    };
    let mut reached = BTreeSet::from([0]);
    for at in 0..program.len() {
        if reached.contains(&at) {
            reached.extend(targets(at));
        }
    }
    let relink = |&at: &usize| {
        let skip = |to: usize| reached.range(at + 1..to).count();
        match targets(at)[..] {
            [to] if program[at].code == JUMP => goto(skip(to)),
            [yes, no] => sock_filter {
                jt: skip(yes) as u8,
                jf: skip(no) as u8,
                ..program[at]
            },
            _ => program[at].clone(),
        }
    };
    reached.iter().map(relink).collect()
}
