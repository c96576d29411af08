//! `husk-image`: fetches OCI images, and keeps them as disks. It is what `husk images` runs.
//!
//! It is a program of its own, so that TLS, HTTP and an async runtime stay out of the `husk run`
//! that remains beside each VM.

mod archive;
mod cache;
mod convert;
mod credentials;
mod digest;
mod oci;
mod registry;
mod sandbox;
mod source;
#[cfg(target_env = "gnu")]
mod sys;
mod unpack;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use clap::{Parser, Subcommand, ValueEnum};
use indicatif::HumanBytes;
use rustix::process::{Signal, set_parent_process_death_signal};

use cache::{Cache, CachedImage};
use source::ImageName;

/// Lists and prunes the OCI images that `husk run --image` keeps as disks.
#[derive(Parser)]
#[command(name = "husk-image", bin_name = "husk images", version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// Show no progress
    #[arg(long, short, global = true)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List the images; this is the default
    #[command(visible_alias = "ls")]
    List,
    /// Fetch an image, or its newer version
    Pull { image: String },
    /// Remove images, by name or id
    Rm {
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Remove the images whose names have gone to newer ones, and what a killed pull has left
    Prune {
        /// Remove every image
        #[arg(long, short)]
        all: bool,
        /// Remove also those that no VM has started from for this long, such as 30d
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        unused_for: Option<Duration>,
    },
    /// Print an image's disk and settings as JSON, for `husk run`
    #[command(hide = true)]
    Resolve { policy: PullPolicy, image: String },
}

/// When a registry is asked.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PullPolicy {
    Missing,
    Always,
    Never,
}

impl Cli {
    fn run(self) -> Result<()> {
        let cache = Cache::of_user()?;
        match self.command.unwrap_or(Command::List) {
            Command::List if self.json => print(serde_json::to_string_pretty(&cache.list()?)?),
            Command::List => print_table(&cache.list()?),
            Command::Pull { image } => {
                let image = resolve(&cache, &image, PullPolicy::Always, self.quiet)?;
                match self.json {
                    true => print(serde_json::to_string_pretty(&image)?),
                    false => print(image.id),
                }
            }
            Command::Rm { images } => images.iter().try_for_each(|image| remove(&cache, image)),
            Command::Prune { all, unused_for } => {
                let is_stale = |image: &CachedImage| {
                    all || image.names.is_empty()
                        || unused_for.is_some_and(|limit| age(image.last_used) >= limit)
                };
                let mut freed = cache.remove_unfinished()?;
                for image in cache.list()?.into_iter().filter(is_stale) {
                    cache.remove(&image.id)?;
                    freed += image.size_bytes;
                }
                print(format_args!("freed {}", HumanBytes(freed)))
            }
            Command::Resolve { policy, image } => {
                // A pull does not go on for a `husk run` that has been stopped.
                set_parent_process_death_signal(Some(Signal::KILL))?;
                let image = resolve(&cache, &image, policy, self.quiet)?;
                print(serde_json::to_string(&image)?)
            }
        }
    }
}

/// Gives the image from the cache, after putting it there if need be.
fn resolve(cache: &Cache, text: &str, policy: PullPolicy, is_quiet: bool) -> Result<CachedImage> {
    let name = ImageName::parse(text)?;
    let key = name.to_string();
    // A file may have changed, and is cheap to look at.
    if matches!(name, ImageName::Registry(_)) && policy != PullPolicy::Always {
        match cache.find(&key) {
            Some(id) => return cache.mark_used(&id, &key),
            None if policy == PullPolicy::Never => {
                bail!("{key} is not in the cache, and --pull never forbids fetching it")
            }
            None => {}
        }
    }
    let fetch = || {
        let auth = name.credentials()?;
        sandbox::enter(&[cache.folder(), &archive::scratch_folder()])?;
        let image = name.open(auth)?;
        cache.ensure(&image.id, |folder| {
            convert::to_disk(&image, folder, (!is_quiet).then_some(&key))
        })?;
        cache.mark_used(&image.id, &key)
    };
    fetch().with_context(|| format!("cannot get the image {key}"))
}

fn remove(cache: &Cache, text: &str) -> Result<()> {
    let name = ImageName::parse(text).map(|name| name.to_string());
    let (images, hex) = (cache.list()?, text.trim_start_matches("sha256:"));
    if let Ok(name) = &name
        && let Some(image) = images.iter().find(|image| image.names.contains(name))
    {
        return match image.names.len() {
            1 => cache.remove(&image.id),
            _ => cache.forget(name),
        };
    }
    let has_id = |image: &&CachedImage| !hex.is_empty() && image.id.hex().starts_with(hex);
    match Vec::from_iter(images.iter().filter(has_id))[..] {
        [image] => cache.remove(&image.id),
        [] => bail!("there is no image {text:?}; `husk images` lists them"),
        _ => bail!("the ids of several images start with {text}"),
    }
}

fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

fn print_table(images: &[CachedImage]) -> Result<()> {
    let names = images.iter().flat_map(|image| &image.names);
    let width = names.map(String::len).max().unwrap_or(0).max(6);
    let row = |name: &str, id: &str, size: &str, used: &str| {
        print(format_args!("{name:width$}  {id:12}  {size:11}  {used}"))
    };
    row("NAME", "ID", "SIZE", "LAST USED")?;
    for image in images {
        let size = HumanBytes(image.size_bytes).to_string();
        let used = format!("{} ago", indicatif::HumanDuration(age(image.last_used)));
        let unnamed = image.names.is_empty().then_some("<none>");
        for name in image.names.iter().map(String::as_str).chain(unnamed) {
            row(name, &image.id.hex()[..12], &size, &used)?;
        }
    }
    Ok(())
}

fn print(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        sys::use_built_in_resolvers();
    }
    let Err(error) = Cli::parse().run() else {
        return ExitCode::SUCCESS;
    };
    // A registry writes part of the message, and must not be able to drive the terminal.
    let message = format!("{error:#}").replace(char::is_control, " ");
    let _ = writeln!(io::stderr(), "husk: {message}");
    ExitCode::FAILURE
}
