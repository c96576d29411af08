//! Writes the messages of `husk` and its libraries to standard error.

use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::stdio;

/// The VM's id, once messages are to be JSON lines.
static JSON_ID: OnceLock<String> = OnceLock::new();

struct Logger;

pub fn install() {
    log::set_logger(&Logger).expect("the logger is installed once");
    log::set_max_level(LevelFilter::Info);
}

/// From now on each message is a line of JSON, in the form of the VMM's log.
pub fn use_json(id: &str) {
    JSON_ID.get_or_init(|| id.into());
}

impl Log for Logger {
    /// What other crates log means nothing to a user of `husk`.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("husk")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let message = record.args().to_string();
        let line = match JSON_ID.get() {
            None => format!("husk: {message}"),
            Some(id) => {
                let now = UNIX_EPOCH + UNIX_EPOCH.elapsed().unwrap_or_default();
                let time = humantime::format_rfc3339_millis(now).to_string();
                let level = match record.level() {
                    Level::Error => "error",
                    _ => "info",
                };
                serde_json::json!({ "time": time, "level": level, "id": id, "message": message })
                    .to_string()
            }
        };
        // With standard error gone, there is nowhere left to report that.
        let _ = stdio::STDERR.put(line + "\n");
    }

    fn flush(&self) {}
}
