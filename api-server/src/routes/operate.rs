//! Routes that start the VM, and act on it once it has started.

use std::sync::Arc;

use resident::release_start_up_memory;
use serde_json::Value;
use spec::*;
use vmm::{Control, Exit, MmdsError, MmdsStore, lock};

use super::{Api, addressed};
use crate::http::{Outcome, Refusal, Request, Response};

pub fn act(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let Action { action_type } = request.json()?;
    match action_type {
        ActionType::InstanceStart => api
            .command(Control::start)
            .inspect(|_| release_start_up_memory()),
        ActionType::FlushMetrics => {
            api.flush_metrics();
            Ok(Response::DONE)
        }
        ActionType::Reboot if api.agent.ask_to_reboot() => Ok(Response::DONE),
        ActionType::SendCtrlAltDel | ActionType::Reboot => {
            api.command(|control| control.type_ctrl_alt_del())
        }
        ActionType::Shutdown => {
            api.agent.ask_to_power_off();
            api.command(|control| control.press_power_button())
        }
        ActionType::PressPowerButton => api.command(|control| control.press_power_button()),
        ActionType::Reset => api.command(Control::reset),
        ActionType::PowerOff => {
            api.vm.end(Exit::new(
                ExitReason::ForcedStop,
                "powered off through the API",
            ));
            Ok(Response::DONE)
        }
    }
}

pub fn set_state(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    match request.json::<VmUpdate>()?.state {
        WantedState::Paused => api.command(|control| control.pause("requested")),
        WantedState::Resumed => api.command(Control::resume),
    }
}

pub fn update_drive(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let update = addressed(request, |update: &DriveUpdate| &update.drive_id)?;
    api.command(|control| control.update_drive(update))
}

pub fn update_interface(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let update = addressed(request, |update: &NetworkInterfaceUpdate| &update.iface_id)?;
    api.command(|control| control.update_interface(update))
}

pub fn update_pmem(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let update = addressed(request, |update: &PmemUpdate| &update.id)?;
    api.command(|control| control.update_pmem(update))
}

pub fn resize_balloon(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let BalloonUpdate { amount_mib } = request.json()?;
    api.command(move |control| control.update_balloon(|balloon| balloon.amount_mib = amount_mib))
}

pub fn set_balloon_interval(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let BalloonStatsUpdate {
        stats_polling_interval_s: seconds,
    } = request.json()?;
    api.command(move |control| {
        control.update_balloon(|balloon| balloon.stats_polling_interval_s = seconds)
    })
}

pub fn resize_memory(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let MemoryHotplugUpdate { requested_size_mib } = request.json()?;
    api.command(move |control| control.request_memory(requested_size_mib))
}

pub fn edit_metadata(
    api: &Api,
    request: &mut Request<'_>,
    edit: fn(&mut MmdsStore, Value) -> Result<(), MmdsError>,
) -> Outcome {
    let document = request.json()?;
    match edit(&mut lock(api.vm.mmds()), document) {
        Ok(()) => Ok(Response::DONE),
        Err(error @ MmdsError::TooLarge { .. }) => Err(Refusal::new(413, error)),
        Err(error) => Err(Refusal::new(400, error)),
    }
}

pub fn create_snapshot(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let wanted = request.json()?;
    api.command(move |control| control.create_snapshot(&wanted))
}

pub fn load_snapshot(api: &Arc<Api>, request: &mut Request<'_>) -> Outcome {
    let wanted = request.json()?;
    api.command(move |control| control.load_snapshot(&wanted))
        .inspect(|_| release_start_up_memory())
}
