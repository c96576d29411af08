//! Threads for the requests that may block.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use super::request::{Outcome, Request};
use crate::disk::Disk;
use crate::irq::EventNotifier;
use crate::lock;

const MAX_THREADS: usize = 8;

/// Threads that carry out blocking requests. They are started when needed, and inherit the worker's
/// seccomp filter.
pub struct Pool<T> {
    disk: Arc<dyn Disk>,
    requests: Sender<Option<Request<T>>>,
    waiting: Arc<Mutex<Receiver<Option<Request<T>>>>>,
    finish: Sender<Outcome<T>>,
    finished: Receiver<Outcome<T>>,
    threads: Vec<JoinHandle<()>>,
    pub in_flight: usize,
    /// Signalled when a request is finished.
    pub notifier: EventNotifier,
}

impl<T: Send + 'static> Pool<T> {
    pub fn new(disk: Arc<dyn Disk>) -> io::Result<Self> {
        let ((requests, waiting), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let (waiting, notifier) = (Arc::new(Mutex::new(waiting)), EventNotifier::new()?);
        Ok(Self {
            disk,
            requests,
            waiting,
            finish,
            finished,
            threads: Vec::new(),
            in_flight: 0,
            notifier,
        })
    }

    pub fn submit(&mut self, request: Request<T>) {
        self.in_flight += 1;
        if self.threads.len() < self.in_flight.min(MAX_THREADS) {
            self.add_thread();
        }
        if self.threads.is_empty() {
            let result = request.execute(&*self.disk);
            let _ = self.finish.send((request, result));
            self.notifier.signal();
        } else {
            let _ = self.requests.send(Some(request));
        }
    }

    /// A finished request. With `wait`, it is `None` only when nothing is in flight.
    pub fn pop(&mut self, wait: bool) -> Option<Outcome<T>> {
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
        let (finish, notifier) = (self.finish.clone(), self.notifier.clone());
        let next = move || lock(&waiting).recv().ok().flatten();
        let spawned = thread::Builder::new()
            .name("disk-io".into())
            .spawn(move || {
                while let Some(request) = next() {
                    let result = request.execute(&*disk);
                    let _ = finish.send((request, result));
                    notifier.signal();
                }
            });
        match spawned {
            Ok(thread) => self.threads.push(thread),
            Err(error) => log::warn!("disk I/O is slower for want of a thread: {error}"),
        }
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.threads
            .iter()
            .for_each(|_| drop(self.requests.send(None)));
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}
