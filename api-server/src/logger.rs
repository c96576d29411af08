//! The log: one line a record, at a bounded rate, and never waiting for its reader.

use std::fmt::Write;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use log::{Level, LevelFilter, Log, Metadata, Record};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde_json::json;
use spec::LoggerConfig;
use vmm::{Error, Exit, lock};

/// A guest can cause log records, so their number in each period is limited.
const PERIOD: Duration = Duration::from_secs(10);
const RECORDS_PER_PERIOD: u32 = 100;
/// Keeps a line within what a pipe takes in one piece.
const MAX_MESSAGE_CHARS: usize = 900;

static LOGGER: OnceLock<Logger> = OnceLock::new();

struct Logger {
    id: String,
    json: bool,
    state: Mutex<State>,
}

/// The logger's settings that the API can change, and the counts of its rate limit.
#[derive(Default)]
struct State {
    file: Option<File>,
    show_level: bool,
    show_origin: bool,
    module: String,
    period_start: Option<Instant>,
    written: u32,
    dropped: u64,
}

pub fn install(id: &str, json: bool) {
    let logger = LOGGER.get_or_init(|| Logger {
        id: id.into(),
        json,
        state: Mutex::default(),
    });
    if log::set_logger(logger).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

pub fn level(config: &LoggerConfig) -> vmm::Result<Option<LevelFilter>> {
    let parse = |name: &String| match name.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::Warn),
        other => other.parse().map_err(|_| {
            Error::new(format_args!(
                "the log level is Off, Error, Warning, Info, Debug or Trace, not {name:?}"
            ))
        }),
    };
    config.level.as_ref().map(parse).transpose()
}

/// What `config` leaves out stays as it is. `file` is its `log_path`, opened.
pub fn configure(config: &LoggerConfig, file: Option<File>) {
    level(config)
        .into_iter()
        .flatten()
        .for_each(log::set_max_level);
    let Some(logger) = LOGGER.get() else { return };
    let mut state = lock(&logger.state);
    state.file = file.or(state.file.take());
    state.show_level = config.show_level.unwrap_or(state.show_level);
    state.show_origin = config.show_log_origin.unwrap_or(state.show_origin);
    if let Some(module) = &config.module {
        state.module.clone_from(module);
    }
}

/// Says why the process ends. A failure is never dropped or filtered, and reaches standard error.
pub fn log_exit(exit: &Exit) {
    let Some(logger) = LOGGER.get() else {
        return eprintln!("husk-vmm: {}", exit.message);
    };
    // A forced stop was asked for.
    if exit.reason.status() == 0 || exit.reason == spec::ExitReason::ForcedStop {
        return log::info!("{}", exit.message);
    }
    let mut state = lock(&logger.state);
    // Once to the log file, if there is one, and then to standard error.
    for _ in 0..=usize::from(state.file.is_some()) {
        logger.write(
            &mut state,
            &Record::builder()
                .level(Level::Error)
                .args(format_args!("{}", exit.message))
                .build(),
        );
        state.file = None;
    }
}

impl Logger {
    fn write(&self, state: &mut State, record: &Record<'_>) {
        let mut message: String = record
            .args()
            .to_string()
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .collect();
        if state.dropped != 0 {
            let _ = write!(message, " ({} earlier records were dropped)", state.dropped);
        }
        let line = self.format(state, record, &message) + "\n";
        let sink = state
            .file
            .as_ref()
            .map_or(rustix::stdio::stderr(), File::as_fd);
        let ready = rustix::event::poll(
            &mut [PollFd::new(&sink, PollFlags::OUT)],
            Some(&Timespec::default()),
        );
        let written = ready == Ok(1) && rustix::io::write(sink, line.as_bytes()).is_ok();
        state.dropped = if written { 0 } else { state.dropped + 1 };
    }

    fn format(&self, state: &State, record: &Record<'_>, message: &str) -> String {
        let (time, thread) = (
            humantime::format_rfc3339_micros(SystemTime::now()),
            std::thread::current(),
        );
        let thread = thread.name().unwrap_or("-");
        if self.json {
            let level = record.level().as_str().to_lowercase();
            return json!({"time": time.to_string(), "id": self.id, "thread": thread, "level": level, "message": message}).to_string();
        }
        let mut line = format!("{time} [{}:{thread}", self.id);
        if state.show_level {
            let _ = write!(line, ":{}", record.level());
        }
        if let Some((file, number)) = record
            .file()
            .zip(record.line())
            .filter(|_| state.show_origin)
        {
            let _ = write!(line, ":{file}:{number}");
        }
        line += "] ";
        // A message may quote the guest or a user, and must stay one harmless line.
        for character in message.chars() {
            if character.is_control() {
                line.extend(character.escape_default())
            } else {
                line.push(character)
            }
        }
        line
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let mut state = lock(&self.state);
        if !record.target().starts_with(&state.module) {
            return;
        }
        if state
            .period_start
            .is_none_or(|start| start.elapsed() > PERIOD)
        {
            (state.period_start, state.written) = (Some(Instant::now()), 0);
        }
        // Whoever asks for debug records wants all of them.
        if record.level() <= Level::Info {
            if state.written == RECORDS_PER_PERIOD {
                state.dropped += 1;
                return;
            }
            state.written += 1;
        }
        self.write(&mut state, record);
    }

    fn flush(&self) {}
}
