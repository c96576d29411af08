//! The commands that set how a user logs in.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use protocol::command::{AddAuthorizedKeys, Empty, SetUserPassword};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::accounts::Account;
use crate::error::{Context, Error, Result};

pub fn add_authorized_keys(request: AddAuthorizedKeys) -> Result<Empty> {
    let is_malformed = |key: &&String| key.starts_with('#') || key.contains('\n');
    if let Some(key) = request.keys.iter().find(is_malformed) {
        return Err(Error::new(format!("{key:?} is not a public key")));
    }
    let account = Account::find(&request.username)?;
    let folder = Path::new(&account.home).join(".ssh");
    // The user owns these paths, and could make them links to files that only root may write. So
    // they are written by a thread that has become the user.
    let write_as_user = || {
        let Account { uid, gid, .. } = account;
        set_thread_groups(&account.groups)?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
        write_keys(&folder, &request.keys, request.reset)
    };
    thread::scope(|scope| scope.spawn(write_as_user).join())
        .unwrap_or_else(|_| Err(ErrorKind::Other.into()))
        .context(format!("write the keys in {folder:?}"))?;
    Ok(Empty {})
}

fn write_keys(folder: &Path, keys: &[String], reset: bool) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let path = folder.join("authorized_keys");
    let old = match fs::read_to_string(&path) {
        Err(error) if reset || error.kind() == ErrorKind::NotFound => String::new(),
        text => text?,
    };
    let mut lines: Vec<&str> = old.lines().filter(|_| !reset).collect();
    for key in keys {
        if !lines.contains(&key.as_str()) {
            lines.push(key);
        }
    }
    // A crash must not leave the user locked out by half a file.
    let draft = path.with_extension("new");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    lines.iter().try_for_each(|line| writeln!(file, "{line}"))?;
    file.sync_all()?;
    fs::rename(draft, path)
}

/// Leaves it to the guest's `chpasswd`, which knows how its passwords are hashed and stored.
pub fn set_password(request: SetUserPassword) -> Result<Empty> {
    let (user, password) = (request.username, request.password.0);
    if user.contains([':', '\n']) || password.contains(&b'\n') {
        return Err(Error::new(
            "a user's name cannot hold a colon or a newline, nor a password a newline",
        ));
    }
    let run = || {
        let mut child = Command::new("chpasswd")
            .args(request.crypted.then_some("-e"))
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let line = [user.as_bytes(), b":", &password, b"\n"].concat();
        // If it has ended already, its own message says why.
        let _ = child.stdin.take().map(|mut input| input.write_all(&line));
        child.wait_with_output()
    };
    let output = run().context("run chpasswd")?;
    if !output.status.success() {
        let why = String::from_utf8_lossy(&output.stderr);
        return Err(Error::new(format!("chpasswd failed: {}", why.trim())));
    }
    Ok(Empty {})
}
