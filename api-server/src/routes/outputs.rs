//! Where the log and the JSON metrics go.

use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use spec::{LoggerConfig, MetricsConfig, VmConfig};
use vmm::{Control, Result, lock};

use super::Api;
use crate::args::Args;
use crate::http::{Request, RouteResult};
use crate::logger;
use crate::metrics::JsonLines;

const METRICS_INTERVAL: Duration = Duration::from_secs(60);

pub fn logger(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (config, server) = (request.json()?, api.clone());
    api.command(move |control| server.apply_logger(control, &config))
}

pub fn metrics(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let (config, server) = (request.json()?, api.clone());
    let result = api.command(move |control| server.apply_metrics(control, &config));
    api.flush_metrics_regularly();
    result
}

/// How long the process took to start, as Firecracker's metrics report it. It is empty unless the
/// jailer passed its start time.
pub fn start_up_times(args: &Args) -> serde_json::Value {
    let Some(start) = args.start_time_us else {
        return serde_json::json!({});
    };
    let micros = |clock| {
        Duration::try_from(clock_gettime(clock))
            .unwrap_or_default()
            .as_micros() as u64
    };
    let own_cpu = micros(ClockId::ProcessCPUTime).saturating_sub(args.start_time_cpu_us);
    serde_json::json!({
        "process_startup_time_us": micros(ClockId::Monotonic).saturating_sub(start),
        "process_startup_time_cpu_us": own_cpu.saturating_add(args.parent_cpu_time_us),
    })
}

fn open_log(control: &mut Control, config: &LoggerConfig) -> Result<Option<File>> {
    logger::level(config)?;
    config
        .log_path
        .as_ref()
        .map(|path| control.host().open_output(path))
        .transpose()
}

impl Api {
    /// Sets up the log. Unlike the rest of the configuration, it can be changed at any time.
    pub fn apply_logger(&self, control: &mut Control, config: &LoggerConfig) -> Result<()> {
        open_log(control, config).map(|file| logger::configure(config, file))
    }

    /// Sets where the JSON metrics go. Like the rest of the configuration, that is fixed once the
    /// VM has started.
    pub fn apply_metrics(&self, control: &mut Control, config: &MetricsConfig) -> Result<()> {
        let vm_config = VmConfig {
            metrics: Some(config.clone()),
            ..VmConfig::clone(&self.vm.config())
        };
        self.replace_config(control, vm_config)
    }

    /// Replaces the VM's configuration. Its log and metrics settings take effect only if all the
    /// rest is accepted.
    pub fn replace_config(&self, control: &mut Control, mut config: VmConfig) -> Result<()> {
        let (log_config, metrics) = (
            config.logger.take().unwrap_or_default(),
            config.metrics.take(),
        );
        let log_file = open_log(control, &log_config)?;
        let open = |metrics: MetricsConfig| {
            let file = control.host().open_output(&metrics.metrics_path);
            file.map(|file| JsonLines::new(file, &metrics, &self.id, &self.start_up))
        };
        let lines = metrics.map(open).transpose()?;
        control.configure(|current| {
            *current = config;
            Ok(())
        })?;
        logger::configure(&log_config, log_file);
        if lines.is_some() {
            *lock(&self.metrics) = lines;
        }
        Ok(())
    }

    /// Writes one line of JSON metrics, if they are configured.
    pub fn flush_metrics(&self) {
        lock(&self.metrics)
            .iter_mut()
            .for_each(|lines| lines.flush(&self.vm.metrics()));
    }

    /// Starts the thread that writes the JSON metrics each minute, if they are configured and it is
    /// not running yet.
    ///
    /// Only an API thread may call this, since the new thread inherits its caller's seccomp filter.
    pub fn flush_metrics_regularly(self: &Arc<Self>) {
        if lock(&self.metrics).is_none() {
            return;
        }
        self.metrics_thread.call_once(|| {
            let api = self.clone();
            let flush = move || loop {
                thread::sleep(METRICS_INTERVAL);
                api.flush_metrics();
            };
            if let Err(error) = thread::Builder::new()
                .name("metrics".into())
                .spawn::<_, ()>(flush)
            {
                log::warn!("metrics will be written only on request: {error}");
            }
        });
    }
}
