//! Freezes a guest's file systems, so that a copy of its disks is consistent, and thaws them.

use std::time::Duration;

use anyhow::Result;
use client::{AGENT_TIMEOUT, Client, agent_route};
use protocol::api::{FreezeRequest, FreezeStatus};
use protocol::command::FreezeState;
use serde::Deserialize;

#[derive(Deserialize)]
struct Changed {
    count: u32,
}

/// Asks the guest's agent, which has `timeout` to answer.
pub fn is_frozen(api: &Client, timeout: Duration) -> client::Result<bool> {
    let status: FreezeStatus = api.get(&agent_route("/filesystems", timeout, &[]))?;
    Ok(status.state == FreezeState::Frozen)
}

/// Gives the number of file systems that were frozen. The VMM thaws them after `thaw_after`.
pub fn freeze(api: &Client, thaw_after: Duration) -> Result<u32> {
    set(
        api,
        FreezeState::Frozen,
        Some(thaw_after.as_millis() as u64),
    )
}

/// Gives the number of file systems that were thawed.
pub fn thaw(api: &Client) -> Result<u32> {
    set(api, FreezeState::Thawed, None)
}

fn set(api: &Client, state: FreezeState, thaw_after_ms: Option<u64>) -> Result<u32> {
    let request = FreezeRequest {
        state,
        thaw_after_ms,
    };
    let answer = api.put(&agent_route("/filesystems", AGENT_TIMEOUT, &[]), &request)?;
    Ok(answer.json::<Changed>()?.count)
}
