//! One line of the report.

use std::fmt::{self, Display};

use serde::Serialize;

/// How bad a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// VMs run, but something is missing or less safe.
    Warning,
    /// Linux guests do not run.
    Problem,
}

/// The outcome of one check.
#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub finding: String,
    pub remedy: Option<String>,
}

/// What was found, and how to mend it unless it is fine.
pub type Diagnosis = (Level, String, Option<String>);

pub fn ok(finding: impl Into<String>) -> Diagnosis {
    (Level::Ok, finding.into(), None)
}

pub fn warning(finding: impl Into<String>, remedy: impl Into<String>) -> Diagnosis {
    (Level::Warning, finding.into(), Some(remedy.into()))
}

pub fn problem(finding: impl Into<String>, remedy: impl Into<String>) -> Diagnosis {
    (Level::Problem, finding.into(), Some(remedy.into()))
}

impl Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let level = format!("{:?}", self.level).to_lowercase();
        let finding = self.finding.replace('\n', &format!("\n{:21}", ""));
        writeln!(out, "{level:8} {:11} {finding}", self.check)?;
        match &self.remedy {
            Some(remedy) => writeln!(out, "{:20} -> {remedy}", ""),
            None => Ok(()),
        }
    }
}
