//! The command line: Firecracker's flags, and a few more.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use lexopt::prelude::*;
use spec::{LoggerConfig, MetricsConfig};

use crate::{API_LEVEL, VERSION};

/// What the command line asks for.
pub enum Command {
    Run(Box<Args>),
    Print(String),
    DescribeSnapshot(String),
    DescribeCpu,
}

/// The options of a VMM that is to run.
#[derive(Default)]
pub struct Args {
    /// The program was run under the name `firecracker`, whose clients parse its version.
    pub as_firecracker: bool,
    pub id: String,
    pub api_socket: Option<String>,
    pub config_file: Option<String>,
    pub metadata: Option<String>,
    pub pci: bool,
    pub seccomp: bool,
    pub landlock: bool,
    pub descriptors: BTreeMap<String, Vec<i32>>,
    pub logger: LoggerConfig,
    pub json_logs: bool,
    pub metrics: Option<MetricsConfig>,
    pub metrics_socket: Option<String>,
    pub max_body_len: usize,
    pub mmds_size_limit: usize,
    pub start_time_us: Option<u64>,
    pub start_time_cpu_us: u64,
    pub parent_cpu_time_us: u64,
}

pub fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Command, lexopt::Error> {
    let mut parser = lexopt::Parser::from_iter(words);
    let name = Path::new(parser.bin_name().unwrap_or_default())
        .file_name()
        .unwrap_or_default();
    let mut args = Args {
        as_firecracker: name.to_string_lossy().starts_with("firecracker"),
        id: "anonymous-instance".into(),
        api_socket: Some("/run/firecracker.socket".into()),
        seccomp: true,
        ..Args::default()
    };
    let (mut no_api, mut max_body_len, mut mmds_size_limit) = (false, None, None);
    while let Some(word) = parser.next()? {
        let flag = match word {
            Long(flag) => flag.to_owned(),
            Short('h') => "help".into(),
            _ => return Err(word.unexpected()),
        };
        let mut text = || parser.value()?.string();
        let number = |text: String| {
            text.parse::<u64>()
                .map_err(|_| format!("--{flag} takes a number, not {text:?}"))
        };
        match flag.as_str() {
            "api-sock" => args.api_socket = Some(text()?),
            "no-api" => no_api = true,
            "config-file" => args.config_file = Some(text()?),
            "id" => args.id = text()?,
            "enable-pci" => args.pci = true,
            "descriptor" => add_descriptor(&mut args.descriptors, &text()?)?,
            "metadata" => args.metadata = Some(text()?),
            "mmds-size-limit" => mmds_size_limit = Some(number(text()?)? as usize),
            "http-api-max-payload-size" => max_body_len = Some(number(text()?)? as usize),
            "log-path" => args.logger.log_path = Some(text()?),
            "log-format" => match text()?.as_str() {
                format @ ("text" | "json") => args.json_logs = format == "json",
                other => return Err(format!("--log-format is text or json, not {other:?}").into()),
            },
            "level" => args.logger.level = Some(text()?),
            "module" => args.logger.module = Some(text()?),
            "show-level" => args.logger.show_level = Some(true),
            "show-log-origin" => args.logger.show_log_origin = Some(true),
            "metrics-path" => {
                args.metrics = Some(MetricsConfig {
                    metrics_path: text()?,
                    ..Default::default()
                })
            }
            "metrics-sock" => args.metrics_socket = Some(text()?),
            "landlock" => args.landlock = true,
            "no-seccomp" => args.seccomp = false,
            "start-time-us" => args.start_time_us = Some(number(text()?)?),
            "start-time-cpu-us" => args.start_time_cpu_us = number(text()?)?,
            "parent-cpu-time-us" => args.parent_cpu_time_us = number(text()?)?,
            "describe-snapshot" => return Ok(Command::DescribeSnapshot(text()?)),
            "describe-cpu" => return Ok(Command::DescribeCpu),
            "snapshot-version" => {
                return Ok(Command::Print(format!("v{}.0.0", vmm::SNAPSHOT_VERSION)));
            }
            "version" if args.as_firecracker => {
                return Ok(Command::Print(format!("Firecracker v{API_LEVEL}")));
            }
            "version" => {
                return Ok(Command::Print(format!(
                    "husk-vmm {VERSION} (Firecracker API {API_LEVEL})"
                )));
            }
            "help" => return Ok(Command::Print(include_str!("usage.txt").trim_end().into())),
            "seccomp-filter" | "boot-timer" => {
                return Err(format!("--{flag} is not supported").into());
            }
            _ => return Err(format!("there is no option --{flag}").into()),
        }
    }
    spec::validate_id(&args.id).map_err(|invalid| format!("--{invalid}"))?;
    if no_api {
        args.config_file
            .as_ref()
            .ok_or("--no-api needs --config-file")?;
        args.api_socket = None;
    }
    args.mmds_size_limit = mmds_size_limit.or(max_body_len).unwrap_or(51_200);
    args.max_body_len = max_body_len.unwrap_or(args.mmds_size_limit.max(1 << 20));
    Ok(Command::Run(Box::new(args)))
}

fn add_descriptor(descriptors: &mut BTreeMap<String, Vec<i32>>, text: &str) -> Result<(), String> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(name, number)| Some((name, number.parse().ok()?)));
    let Some((name, number @ 3..)) = parsed else {
        return Err(format!(
            "--descriptor takes NAME=FD with FD above 2, not {text:?}"
        ));
    };
    if descriptors.values().flatten().any(|given| *given == number) {
        return Err(format!("descriptor {number} is given twice"));
    }
    descriptors.entry(name.into()).or_default().push(number);
    Ok(())
}
