//! Routes that start the VM, and change it once it has started.

use std::sync::Arc;

use serde_json::Value;
use spec::*;
use vmm::{Control, Exit, MmdsError, MmdsStore, lock};

use super::{Api, body_matching_path_id, path_segments};
use crate::http::{HttpError, Request, Response, RouteResult};

/// `PUT /actions`
pub fn action(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let Action { action_type } = request.json()?;
    match action_type {
        ActionType::InstanceStart => {
            let start = match request.query.split('&').any(|it| it == "paused=true") {
                true => Control::start_paused,
                false => Control::start,
            };
            api.command(start)
        }
        ActionType::FlushMetrics => {
            api.flush_metrics();
            Ok(Response::NO_CONTENT)
        }
        ActionType::Reboot if api.agent.ask_to_reboot() => Ok(Response::NO_CONTENT),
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
            Ok(Response::NO_CONTENT)
        }
    }
}

/// `PATCH /vm`: pauses or resumes.
pub fn set_state(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    match request.json::<VmUpdate>()?.state {
        WantedState::Paused => api.command(|control| control.pause("requested")),
        WantedState::Resumed => api.command(Control::resume),
    }
}

pub fn update_drive(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let update = body_matching_path_id(request, |update: &DriveUpdate| &update.drive_id)?;
    api.command(|control| control.update_drive(update))
}

/// `PUT /drives/{drive_id}/medium`
pub fn change_medium(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let medium = request.json()?;
    let id = String::from(path_segments(&request.path).nth(1).unwrap_or_default());
    api.command(move |control| control.change_medium(&id, medium))
}

pub fn update_interface(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let update =
        body_matching_path_id(request, |update: &NetworkInterfaceUpdate| &update.iface_id)?;
    api.command(|control| control.update_interface(update))
}

pub fn update_pmem(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let update = body_matching_path_id(request, |update: &PmemUpdate| &update.id)?;
    api.command(|control| control.update_pmem(update))
}

pub fn resize_balloon(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let BalloonUpdate { amount_mib } = request.json()?;
    api.command(move |control| control.update_balloon(|balloon| balloon.amount_mib = amount_mib))
}

pub fn set_balloon_interval(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let BalloonStatsUpdate {
        stats_polling_interval_s: seconds,
    } = request.json()?;
    api.command(move |control| {
        control.update_balloon(|balloon| balloon.stats_polling_interval_s = seconds)
    })
}

pub fn resize_memory(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let MemoryHotplugUpdate { requested_size_mib } = request.json()?;
    api.command(move |control| control.request_memory(requested_size_mib))
}

/// `PUT /mmds` and `PATCH /mmds`. The store has a lock of its own, so neither needs the control
/// thread.
pub fn edit_metadata(
    api: &Api,
    request: &mut Request<'_>,
    edit: fn(&mut MmdsStore, Value) -> Result<(), MmdsError>,
) -> RouteResult {
    let document = request.json()?;
    match edit(&mut lock(api.vm.mmds()), document) {
        Ok(()) => Ok(Response::NO_CONTENT),
        Err(error @ MmdsError::TooLarge { .. }) => Err(HttpError::new(413, error)),
        Err(error) => Err(HttpError::new(400, error)),
    }
}

pub fn load_snapshot(api: &Arc<Api>, request: &mut Request<'_>) -> RouteResult {
    let body = request.json()?;
    api.command(move |control| control.load_snapshot(&body))
}
