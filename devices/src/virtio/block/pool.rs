//! Threads for the requests that may block.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::request::Request;
use crate::disk::Disk;
use crate::irq::Bell;
use crate::lock;

const MAX_THREADS: usize = 8;

pub type Outcome = (Request, io::Result<()>);

/// Threads are started when they are needed, and inherit the worker's seccomp filter.
pub struct Pool {
    disk: Arc<dyn Disk>,
    requests: Sender<Option<Request>>,
    waiting: Arc<Mutex<Receiver<Option<Request>>>>,
    finish: Sender<Outcome>,
    finished: Receiver<Outcome>,
    threads: Vec<JoinHandle<()>>,
    pub in_flight: usize,
    /// Rings when a request is finished.
    pub bell: Bell,
}

impl Pool {
    pub fn new(disk: Arc<dyn Disk>) -> io::Result<Self> {
        let ((requests, waiting), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let (waiting, bell) = (Arc::new(Mutex::new(waiting)), Bell::new()?);
        Ok(Self {
            disk,
            requests,
            waiting,
            finish,
            finished,
            threads: Vec::new(),
            in_flight: 0,
            bell,
        })
    }

    pub fn submit(&mut self, request: Request) {
        self.in_flight += 1;
        if self.threads.len() < self.in_flight.min(MAX_THREADS) {
            self.add_thread();
        }
        if self.threads.is_empty() {
            let result = request.execute(&*self.disk);
            let _ = self.finish.send((request, result));
            self.bell.ring();
        } else {
            let _ = self.requests.send(Some(request));
        }
    }

    /// A finished request. With `wait`, it is `None` only when nothing is in flight.
    pub fn pop(&mut self, wait: bool) -> Option<Outcome> {
        let outcome = match self.in_flight {
            0 => None,
            _ if wait => self.finished.recv().ok(),
            _ => self.finished.try_recv().ok(),
        }?;
        self.in_flight -= 1;
        Some(outcome)
    }

    fn add_thread(&mut self) {
        let (disk, waiting) = (self.disk.clone(), self.waiting.clone());
        let (finish, bell) = (self.finish.clone(), self.bell.clone());
        let next = move || lock(&waiting).recv().ok().flatten();
        let spawned = thread::Builder::new()
            .name("disk-io".into())
            .spawn(move || {
                while let Some(request) = next() {
                    let result = request.execute(&*disk);
                    let _ = finish.send((request, result));
                    bell.ring();
                }
            });
        match spawned {
            Ok(thread) => self.threads.push(thread),
            Err(error) => log::warn!("disk I/O is slower for want of a thread: {error}"),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.threads
            .iter()
            .for_each(|_| drop(self.requests.send(None)));
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
