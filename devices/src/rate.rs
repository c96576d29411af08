//! Token buckets.
//!
//! Work is paid for after it is done, since a packet's size is known only then. A bucket in debt
//! blocks until it is paid off, so requests of any size average out at the configured rate.

use std::time::{Duration, Instant};

/// A debt is never waited on for longer than this in one go.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

struct Bucket {
    size: f64,
    per_second: f64,
    burst: u64,
    tokens: f64,
    refilled: Instant,
}

impl Bucket {
    fn new(config: spec::TokenBucket, now: Instant) -> Option<Self> {
        let size = config.size as f64;
        (config.size != 0 && config.refill_time != 0).then(|| Self {
            size,
            per_second: size * 1000.0 / config.refill_time as f64,
            burst: config.one_time_burst.unwrap_or(0),
            tokens: size,
            refilled: now,
        })
    }

    fn refill(&mut self, now: Instant) {
        let earned = (now - self.refilled).as_secs_f64() * self.per_second;
        self.tokens = (self.tokens + earned).min(self.size);
        self.refilled = now;
    }

    fn charge(&mut self, cost: u64) {
        let free = cost.min(self.burst);
        self.burst -= free;
        self.tokens -= (cost - free) as f64;
    }

    fn wait(&self) -> Option<Duration> {
        let seconds = (1.0 - self.tokens) / self.per_second;
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64())))
    }
}

/// Limits operations and bytes per second, with a token bucket for each.
#[derive(Default)]
pub struct Limiter {
    bytes: Option<Bucket>,
    operations: Option<Bucket>,
    blocked_until: Option<Instant>,
}

impl Limiter {
    pub fn new(config: Option<spec::RateLimiter>) -> Self {
        let (config, now) = (config.unwrap_or_default(), Instant::now());
        Self {
            bytes: config.bandwidth.and_then(|bucket| Bucket::new(bucket, now)),
            operations: config.ops.and_then(|bucket| Bucket::new(bucket, now)),
            blocked_until: None,
        }
    }

    /// Whether one more operation may start.
    pub fn admits(&mut self) -> bool {
        (self.bytes.is_none() && self.operations.is_none()) || self.admits_at(Instant::now())
    }

    fn admits_at(&mut self, now: Instant) -> bool {
        let waits = self
            .bytes
            .iter_mut()
            .chain(&mut self.operations)
            .filter_map(|bucket| {
                bucket.refill(now);
                bucket.wait()
            });
        self.blocked_until = waits.max().map(|wait| now + wait);
        self.blocked_until.is_none()
    }

    /// Pays for one operation.
    pub fn charge(&mut self, bytes: usize) {
        self.bytes
            .iter_mut()
            .for_each(|bucket| bucket.charge(bytes as u64));
        self.operations
            .iter_mut()
            .for_each(|bucket| bucket.charge(1));
    }

    /// When to ask again, after a refusal.
    pub fn deadline(&self) -> Option<Instant> {
        self.blocked_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_of_any_size_average_out_at_the_rate() {
        for request in [100, 4096, 50_000] {
            let bucket = spec::TokenBucket {
                size: 10_000,
                one_time_burst: Some(70_000),
                refill_time: 100,
            };
            let mut limiter = Limiter::new(Some(spec::RateLimiter {
                bandwidth: Some(bucket),
                ops: None,
            }));
            let (start, mut moved) = (Instant::now(), 0);
            for millisecond in 0..100_000 {
                while limiter.admits_at(start + Duration::from_millis(millisecond)) {
                    limiter.charge(request);
                    moved += request;
                }
            }
            let expected: usize = 100 * 100_000 + 10_000 + 70_000;
            assert!(
                expected.abs_diff(moved) <= request + 100,
                "{request}: {moved}"
            );
        }
    }
}
