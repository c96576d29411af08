//! Slow work on a VM, which is done beside the workers so that a silent node cannot hold them up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use crate::object::Key;
use crate::queue::Queue;

/// At most one job of a kind for each VM. None outlives the process, so each must be safe to start
/// again.
pub struct Jobs<T>(Mutex<HashMap<Key, Job<T>>>);

struct Job<T> {
    id: String,
    result: Arc<Mutex<Option<T>>>,
    task: JoinHandle<()>,
}

/// Where a job puts its result, as often as it has one.
pub struct Publisher<T> {
    key: Key,
    queue: &'static Queue,
    result: Arc<Mutex<Option<T>>>,
}

impl<T> Publisher<T> {
    pub fn publish(&self, result: T) {
        *self.result.lock().unwrap() = Some(result);
        self.queue.add(self.key.clone());
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<T> Default for Jobs<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Jobs<T> {
    /// The latest result of the job `id`. If the VM has another job or none, this one is started.
    pub fn poll<F>(
        &self,
        queue: &'static Queue,
        key: &Key,
        id: String,
        work: impl FnOnce(Publisher<T>) -> F,
    ) -> Option<T>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut jobs = self.0.lock().unwrap();
        if let Some(job) = jobs.get(key).filter(|job| job.id == id) {
            return job.result.lock().unwrap().clone();
        }
        let result = Arc::new(Mutex::new(None));
        let task = tokio::spawn(work(Publisher {
            key: key.clone(),
            queue,
            result: result.clone(),
        }));
        jobs.insert(key.clone(), Job { id, result, task });
        None
    }

    pub fn stop(&self, key: &Key) {
        self.0.lock().unwrap().remove(key);
    }

    pub fn stop_all(&self) {
        self.0.lock().unwrap().clear();
    }
}
