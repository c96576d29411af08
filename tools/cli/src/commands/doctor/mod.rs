//! `husk doctor`

mod finding;
mod host;
mod lab;
mod self_test;

use std::time::Duration;

use anyhow::Result;
use runner::units;

use super::report::print_json;
use crate::terminal::print;
use finding::{Diagnosis, Finding, Level};

/// The arguments of `husk doctor`.
#[derive(clap::Args)]
pub struct Options {
    /// Also boot the default kernel, and try its devices, a snapshot and a migration
    #[arg(long)]
    self_test: bool,
    /// How long the self-test waits for any one thing
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "1m", requires = "self_test")]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The findings so far. As text, each is printed at once, so that a step which hangs can be told.
struct Report {
    is_json: bool,
    findings: Vec<Finding>,
}

impl Report {
    fn add(&mut self, check: &'static str, (level, finding, remedy): Diagnosis) -> Result<()> {
        let finding = Finding {
            check,
            level,
            finding,
            remedy,
        };
        if !self.is_json {
            print(finding.to_string())?;
        }
        self.findings.push(finding);
        Ok(())
    }

    fn has_problem(&self) -> bool {
        self.findings.iter().any(|it| it.level == Level::Problem)
    }
}

/// The exit status is 1 if there is a problem.
pub fn run(options: Options) -> Result<u8> {
    let mut report = Report {
        is_json: options.json,
        findings: Vec::new(),
    };
    if options.self_test {
        report.add("versions", host::describe())?;
    }
    for (check, diagnosis) in host::check() {
        report.add(check, diagnosis)?;
    }
    if options.self_test && report.has_problem() {
        let skipped = finding::problem("no guest was started", "mend the problems above first");
        report.add("boot", skipped)?;
    } else if options.self_test {
        self_test::run(options.timeout, |check, found| report.add(check, found))?;
    }
    if options.json {
        print_json(&report.findings)?;
    }
    Ok(report.has_problem().into())
}
