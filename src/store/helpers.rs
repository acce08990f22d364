//! The threads that do one queue's blocking work, so that its other requests need not wait.
//!
//! Each queue has its own, so slow storage under one disk takes no thread from another. They are
//! started when there is work, and end when there has been none for a while.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::sys::sync::EventFd;
use crate::text::throttled_log::warn_throttled;

/// The most blocking calls of one queue that run at once.
const MOST_THREADS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for other queues' helpers to end, if they are idle.
const SPAWN_TRIES: usize = 1200;

type Job<'m> = Box<dyn FnOnce(End<'_>) + Send + 'm>;

#[derive(Default)]
struct State {
    waiting: VecDeque<(u32, Job<'static>)>,
    /// Each job's request, and whether it has succeeded.
    ended: Vec<(u32, bool)>,
    threads: usize,
    idle_threads: usize,
    is_finishing: bool,
    wake_queue: Option<Arc<EventFd>>,
}

#[derive(Default)]
struct Team {
    state: Mutex<State>,
    has_work: Condvar,
    thread_ended: Condvar,
    /// Whether `ended` has anything. The queue polls this.
    has_news: AtomicBool,
}

/// Reports the end of a job. The job may go on with work that its request need not wait for.
pub struct End<'a> {
    team: &'a Team,
    request: u32,
}

impl End<'_> {
    pub fn report(self, succeeded: bool) {
        let mut state = self.team.state.lock();
        state.ended.push((self.request, succeeded));
        let had_news = self.team.has_news.swap(true, Release);
        let wake = state.wake_queue.clone().filter(|_| !had_news);
        drop(state);
        wake.inspect(|event| event.signal());
    }
}

#[derive(Default)]
pub struct Helpers<'m> {
    team: Arc<Team>,
    /// The jobs that `reap` has yet to report.
    running: usize,
    borrows: PhantomData<Job<'m>>,
}

impl<'m> Helpers<'m> {
    /// Has `event` signalled whenever [`Self::reap`] has something new to report.
    pub fn wake_by(&self, event: &Arc<EventFd>) {
        self.team.state.lock().wake_queue = Some(event.clone());
    }

    pub fn start(&mut self, request: u32, job: impl FnOnce(End<'_>) + Send + 'm) {
        // SAFETY: `drop` waits until every job has been run or dropped, and no queue is leaked.
        let job = unsafe { std::mem::transmute::<Job<'m>, Job<'static>>(Box::new(job)) };
        self.running += 1;
        let mut state = self.team.state.lock();
        state.waiting.push_back((request, job));
        let needs_thread = state.waiting.len() > state.idle_threads && state.threads < MOST_THREADS;
        state.threads += usize::from(needs_thread);
        drop(state);
        self.team.has_work.notify_one();
        if needs_thread {
            self.add_thread();
        }
    }

    /// If the host has no thread to give, the job waits for one that exists, and otherwise fails.
    /// The queue cannot run it itself, since a job may wait for the queue to pass a grace period.
    fn add_thread(&self) {
        for _ in 0..SPAWN_TRIES {
            let team = self.team.clone();
            if crate::sys::spawn("helper", move || team.work()).is_ok() {
                return;
            } else if self.team.state.lock().threads > 1 {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let mut state = self.team.state.lock();
        state.threads -= 1;
        while state.threads == 0
            && let Some((request, _)) = state.waiting.pop_front()
        {
            warn_throttled!(
                "a request fails, since no thread can be started: raise the limit on tasks"
            );
            MutexGuard::unlocked(&mut state, || End { team: &self.team, request }.report(false));
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.running > 0
    }

    /// Reports each job that has ended. False if none has.
    #[inline]
    pub fn reap(&mut self, ended: &mut impl FnMut(u32, bool)) -> bool {
        if self.running == 0 || !self.team.has_news.load(Acquire) {
            return false;
        }
        let mut state = self.team.state.lock();
        self.team.has_news.store(false, Release);
        self.running -= state.ended.len();
        state.ended.drain(..).for_each(|(request, succeeded)| ended(request, succeeded));
        true
    }

    /// Drops the jobs that have not begun, and waits for the others.
    pub fn finish(&mut self) {
        let mut state = self.team.state.lock();
        state.waiting.clear();
        state.is_finishing = true;
        self.team.has_work.notify_all();
        self.team.thread_ended.wait_while(&mut state, |state| state.threads > 0);
    }
}

impl Drop for Helpers<'_> {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Team {
    fn work(&self) {
        let mut state = self.state.lock();
        while !state.is_finishing {
            if let Some((request, job)) = state.waiting.pop_front() {
                MutexGuard::unlocked(&mut state, || job(End { team: self, request }));
                continue;
            }
            state.idle_threads += 1;
            let timed_out = self.has_work.wait_for(&mut state, IDLE_TIMEOUT).timed_out();
            state.idle_threads -= 1;
            if timed_out && state.waiting.is_empty() {
                break;
            }
        }
        state.threads -= 1;
        self.thread_ended.notify_all();
    }
}
