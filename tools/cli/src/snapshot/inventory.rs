//! How `husk run` shows its VM's files to `husk snapshot`. Some have no name in any folder, so it
//! sends their descriptors.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use anyhow::{Context, Result};
use launcher::protocol::{receive, send};
use serde::{Deserialize, Serialize};

use super::{Recipe, Stamp};
use crate::registry::{self, Vm};

pub const SOCKET: &str = "inventory.sock";

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub name: String,
    /// Where a file of the user's that the VM only reads was found, and how it was then.
    pub origin: Option<(PathBuf, Stamp)>,
}

pub struct Inventory {
    pub recipe: Recipe,
    pub files: Vec<(Item, File)>,
}

impl Inventory {
    pub fn serve(self, listener: UnixListener) {
        std::thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                // A client that gets too little reports that.
                let _ = send(&client, &(&self.recipe, self.files.len()), &[]).and_then(|()| {
                    self.files
                        .iter()
                        .try_for_each(|(item, file)| send(&client, item, &[file.as_fd()]))
                });
            }
        });
    }

    pub fn fetch(vm: &Vm) -> Result<Self> {
        let socket = registry::with_short_path(&vm.file(SOCKET)?, |path| UnixStream::connect(path))
            .context("`husk run` cannot show the VM's files; it needs /proc for that")?;
        let (recipe, count): (Recipe, usize) = receive(&socket, None)?.message;
        let next = |_| {
            let mut received = receive(&socket, None)?;
            Ok((
                received.message,
                received
                    .descriptors
                    .pop()
                    .context("a file is missing")?
                    .into(),
            ))
        };
        Ok(Self {
            recipe,
            files: (0..count).map(next).collect::<Result<_>>()?,
        })
    }
}
