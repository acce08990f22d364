//! Everything at once: guests check their disks against a model while the serving process is
//! killed, stopped and restarted, the parent is signalled, killed and replaced, data is moved,
//! saved and wiped, disks grow, commands are cancelled, allocations fail, second VMs boot and
//! destructive commands are tried. None of that may cost a guest a byte or a request, or show its
//! data to another.
//!
//! `VRAM_CHAOS=SECONDS` or `VRAM_CHAOS=SECONDS,SEED` sets its length and seed. The seed fixes what
//! each thread does, though not how the threads interleave.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};

use crate::support::front::message::GET_VRING_BASE;
use crate::support::front::{DISCARD, range, words};
use crate::support::*;

/// What the chaos is let loose on.
pub struct Scene {
    /// Each disk's name, size and further settings.
    pub disks: &'static [(&'static str, u64, &'static str)],
    /// Data is moved among these, RAM and files. The simulated ones run out of memory at times.
    pub gpus: &'static [&'static str],
    /// Whether the GPUs keep their memory through a kill. If not, there are only restarts.
    pub survives_kills: bool,
}

const LARGEST: u64 = 24 * MIB;
const BASE: u64 = 10 * MIB + 512;
/// The test goes on until each of these has happened, however slow the machine is.
const REQUIRED: [&str; 14] = [
    "kill",
    "stop",
    "restart",
    "move",
    "save",
    "wipe",
    "resize",
    "cancel",
    "no memory",
    "shutdown",
    "parent: signal",
    "parent: kill",
    "a second VM is refused",
    "a destructive command is refused",
];

/// How often each thing has happened.
#[derive(Default)]
struct Tally(Mutex<BTreeMap<String, u64>>);

impl Tally {
    fn count(&self, what: &str) {
        *self.0.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    fn missing(&self, scene: &Scene) -> Vec<&'static str> {
        let counts = self.0.lock().unwrap();
        let required = REQUIRED.into_iter().filter(|&what| what != "kill" || scene.survives_kills);
        required.filter(|&what| !counts.contains_key(what)).collect()
    }
}

/// Sets its flag when dropped, so that a thread which fails ends the others.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// One daemon, from its start to its shutdown.
struct Life<'a> {
    daemon: &'a Daemon,
    scene: &'a Scene,
    tally: &'a Tally,
    /// Ends the guests and the kills.
    ending: AtomicBool,
}

impl Life<'_> {
    /// Sends a command, and returns its result if it is known to have worked. With `cancel`, it
    /// hangs up at the first sign of progress.
    fn command(&self, request: Value, cancel: bool) -> Option<Value> {
        let name = request["command"].as_str().unwrap();
        let mut stream = UnixStream::connect(self.daemon.path("control.sock")).ok()?;
        stream.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let _ = stream.write_all(format!("{request}\n").as_bytes());
        for line in BufReader::new(stream).lines() {
            let line = match line {
                Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("{request} hangs"),
                Err(_) => break,
                Ok(line) => line,
            };
            let reply: Value = serde_json::from_str(&line).unwrap();
            if let Some(result) = reply.get("ok") {
                self.tally.count(name);
                return Some(result.clone());
            } else if let Some(error) = reply["error"].as_str() {
                let full = error.contains("out of memory") || error.contains("is needed");
                let kind = format!("{name}: {}", error.replace(char::is_numeric, ""));
                if error.contains("To destroy the data") {
                    self.tally.count("a destructive command is refused");
                }
                self.tally.count(if full { "no memory" } else { &kind });
                return None;
            } else if cancel {
                self.tally.count("cancel");
                return None;
            }
        }
        self.tally.count(&format!("{name}: cut off"));
        None
    }

    fn try_to_destroy(&self, disk: &str, command: &str) {
        let outcome = self.command(json!({"command": command, "disk": disk}), false);
        assert!(outcome.is_none(), "{disk}: `{command}` has destroyed what a guest depends on");
    }

    fn try_to_boot(&self, socket: &Path) {
        let mut stranger = Stranger::at(socket);
        if stranger.front.start().is_some() && stranger.is_kept_out() {
            self.tally.count("a second VM is refused");
        }
    }

    fn trouble_the_parent(&self, rng: &mut Rng) {
        pause(rng.u64(..300));
        if rng.bool() {
            self.daemon.kill_parent();
            self.daemon.status();
            return self.tally.count("parent: kill");
        }
        let count = || self.daemon.log().matches("stops once its guests have gone").count();
        let before = count();
        let signals = [Signal::TERM, Signal::INT, Signal::QUIT, Signal::USR1, Signal::ALARM];
        daemon::signal(self.daemon.parent(), rng.choice(signals).unwrap());
        eventually("the signal is answered", || count() > before);
        self.tally.count("parent: signal");
    }

    fn trouble_the_process(&self, rng: &mut Rng) {
        // It is the same thread, since a kill of both processes at once is the daemon's end.
        if rng.u8(..4) > 0 {
            return self.trouble_the_parent(rng);
        }
        pause(rng.u64(..1500));
        if self.scene.survives_kills && rng.u8(..3) > 0 {
            self.daemon.kill_child();
            self.tally.count("kill");
            if rng.u8(..4) == 0 {
                // This one may find the next process while it takes the disks over.
                pause(rng.u64(..30));
                self.daemon.kill_child();
            }
            self.daemon.status();
            return;
        }
        // A restart may end the process at any moment, so the signals may find nobody.
        let pid = Pid::from_raw(self.daemon.child() as i32).unwrap();
        if let Ok(process) = pidfd_open(pid, PidfdFlags::empty()) {
            let _ = pidfd_send_signal(&process, Signal::STOP);
            pause(rng.u64(..300));
            let _ = pidfd_send_signal(&process, Signal::CONT);
            self.tally.count("stop");
        }
    }

    fn trouble_a_device(&self, rng: &mut Rng) {
        let fault = match rng.u8(..6) {
            0 | 1 => format!("capacity={}", rng.u64(..16 * MIB)),
            // Earlier steps open the device, and without that its data would be out of reach.
            2 | 3 => format!("fail-step={}", rng.u64(8..24)),
            _ => String::new(),
        };
        self.daemon.fault(rng.choice(self.scene.gpus).unwrap(), &fault);
        pause(rng.u64(..300));
    }

    fn operate(&self, rng: &mut Rng) {
        let Some(disks) = self.command(json!({"command": "list"}), false) else { return pause(20) };
        // A daemon that is shutting down may have let go of its disks.
        let Some(chosen) = disks.as_array().and_then(|disks| rng.choice(disks)) else { return };
        let homes =
            chosen[if chosen["backing"].is_null() { "homes" } else { "cache-homes" }].as_array();
        let Some(home) = homes.and_then(|homes| rng.choice(homes)) else { return };
        let from = &home["device"];
        let folder = format!("file:{}", self.daemon.path("").display());
        let others: Vec<_> = self
            .scene
            .gpus
            .iter()
            .copied()
            .chain(["ram", &folder])
            .filter(|device| from != device)
            .collect();
        let to = rng.choice(others);
        // With no name, a command is for all disks.
        let disk = if rng.u8(..4) == 0 { &Value::Null } else { &chosen["name"] };
        let request = match rng.u8(..12) {
            0 => json!({"command": "restart"}),
            1 => json!({"command": "park", "disk": disk, "to": rng.choice(["ram", &folder])}),
            2 | 3 => json!({"command": "unpark", "disk": disk}),
            _ => json!({"command": "move", "disk": disk, "from": from, "to": to}),
        };
        self.command(request, rng.u8(..4) == 0);
        pause(rng.u64(..200));
    }
}

/// What one round of requests changed: each range's offset and new bytes.
type Changes = Vec<(usize, Vec<u8>)>;

/// Finds the one of the `rounds`, which led on from `state`, during which `image` fits the disk
/// best, and returns the offsets of the sectors that do not fit even then. A sector that this round
/// wrote may be old or new, but not part of each.
fn wrong_sectors(image: &[u8], mut state: Vec<u8>, rounds: &[Changes]) -> BTreeSet<usize> {
    assert_eq!(image.len(), state.len());
    let differs = |state: &[u8], at: usize| state[at..at + 512] != image[at..at + 512];
    let sectors = (0..image.len()).step_by(512);
    let mut unexplained: BTreeSet<_> = sectors.filter(|&at| differs(&state, at)).collect();
    let mut fewest = unexplained.clone();
    for changes in rounds {
        let mut overwritten = Vec::new();
        for (offset, bytes) in changes {
            state[*offset..][..bytes.len()].copy_from_slice(bytes);
            for at in (*offset..offset + bytes.len()).step_by(512) {
                if differs(&state, at) {
                    overwritten.push(at);
                } else {
                    unexplained.remove(&at);
                }
            }
        }
        if unexplained.len() < fewest.len() {
            fewest = unexplained.clone();
        }
        unexplained.extend(overwritten);
    }
    fewest
}

/// The file that a disk's settings name.
#[derive(Clone, Copy, PartialEq)]
enum File {
    SavedOnExit,
    Backing,
    /// All such disks have `base.raw`.
    Base,
}

impl File {
    fn of(settings: &str) -> Self {
        match (settings.contains("backing ="), settings.contains("base =")) {
            (true, _) => Self::Backing,
            (_, true) => Self::Base,
            _ => Self::SavedOnExit,
        }
    }

    /// What a new disk of `size` bytes holds.
    fn first_contents(self, size: usize) -> Vec<u8> {
        let mut bytes = if self == Self::SavedOnExit { Vec::new() } else { pages::varied(5, BASE) };
        bytes.resize(size, 0);
        bytes
    }
}

struct Guest<'a> {
    life: &'a Life<'a>,
    disk: &'a str,
    is_swap: bool,
    file: File,
    model: &'a mut Model,
}

impl Guest<'_> {
    fn socket(&self) -> PathBuf {
        self.life.daemon.path(&format!("{}.sock", self.disk))
    }

    /// Boots a new guest, which must not find what the last one swapped out.
    fn boot(&mut self) -> Front {
        if self.is_swap {
            self.model.bytes.fill(0);
        }
        Self::start(Front::unconfigured(
            &self.socket(),
            Profile { queues: 2, ..Profile::default() },
        ))
    }

    fn start(mut front: Front) -> Front {
        // A kill that lands inside a message may hang up.
        if front.start().is_none() {
            front.reconnect();
        }
        front
    }

    /// Returns its connection, so that the daemon is shut down under a guest.
    fn run(mut self) -> Front {
        let mut front = self.boot();
        self.model.check_all(&mut front);
        while !self.life.ending.load(Relaxed) {
            match self.model.rng.u8(..60) {
                0 => {
                    drop(front);
                    front = self.wipe_and_return();
                }
                1 | 2 => self.save(&mut front),
                3 | 4 => self.discard_much(&mut front),
                5 => self.model.check_all(&mut front),
                6 => self.resize(&mut front),
                7 => self.lose_connection(&mut front),
                8 => front = self.go_away_and_return(front),
                9 => {
                    let command = ["wipe", "remove"][self.model.rng.usize(..2)];
                    let (life, disk) = (self.life, self.disk);
                    during(|| life.try_to_destroy(disk, command), || self.model.round(&mut front));
                }
                _ => self.model.round(&mut front),
            }
        }
        front
    }

    fn lose_connection(&mut self, front: &mut Front) {
        // A kill may have had the daemon hang up already, and the guest must have been served.
        self.model.round(front);
        front.lose_connection();
        self.life.try_to_boot(&self.socket());
        if self.model.rng.bool() {
            self.life.try_to_destroy(self.disk, ["wipe", "remove"][self.model.rng.usize(..2)]);
        }
        front.reconnect();
    }

    /// The guest is saved, and restored in new memory.
    fn go_away_and_return(&mut self, front: Front) -> Front {
        let request = json!({"command": "hand-over", "disk": self.disk});
        eventually("it is announced", || self.life.command(request.clone(), false).is_some());
        // If a kill has the daemon hang up, the rings have stopped all the same.
        let _ = (0..2).try_for_each(|queue| front.ask(GET_VRING_BASE, &words(&[queue])).map(drop));
        let guest = front.snapshot();
        drop(front);
        self.life.try_to_boot(&self.socket());
        self.life.try_to_destroy(self.disk, "wipe");
        let mut front = Self::start(guest.arrive_at(&self.socket()));
        self.model.check_all(&mut front);
        front
    }

    /// Enough to empty pieces, and then it sometimes leaves them alone until they are freed.
    fn discard_much(&mut self, front: &mut Front) {
        let size = self.model.bytes.len() as u64;
        let start = self.model.rng.u64(..size / MIB) * MIB;
        front.zero(DISCARD, &range(start, size - start, 0)).unwrap();
        self.model.bytes[start as usize..].fill(0);
        pause(self.model.rng.u64(..700));
    }

    fn save(&mut self, front: &mut Front) {
        let cancel = self.model.rng.u8(..4) == 0;
        // A cancelled save may yet finish, and must not replace the image of the next.
        let ending = if cancel { "cancelled" } else { "saved" };
        let path = self.life.daemon.path(&format!("{}.{ending}", self.disk));
        let request = json!({"command": "save", "disk": self.disk, "file": path});
        let before = self.model.bytes.clone();
        let mut rounds = Vec::new();
        let write_on = || {
            self.model.round(front);
            let changed = self.model.changed.iter().cloned();
            rounds.push(
                changed.map(|range| (range.start, self.model.bytes[range].to_vec())).collect(),
            );
        };
        if during(|| self.life.command(request, cancel), write_on).is_some() && !cancel {
            let image = fs::read(path).unwrap();
            let wrong = wrong_sectors(&image, before, &rounds);
            assert!(wrong.is_empty(), "{}: the image is wrong at {wrong:?}", self.disk);
        }
    }

    /// A resize that fails or is cut off leaves the old size or the new.
    fn resize(&mut self, front: &mut Front) {
        let old = self.model.bytes.len() as u64;
        let new = old + (self.model.rng.u64(1..8192) * 512).next_multiple_of(self.model.block);
        if new > LARGEST {
            return;
        }
        let request = json!({"command": "resize", "disk": self.disk, "size": new});
        let done = during(|| self.life.command(request, false), || self.model.round(front));
        let disks = self.life.daemon.status()["disks"].take();
        let disk = disks.as_array().unwrap().iter().find(|disk| disk["name"] == self.disk);
        let size = disk.unwrap()["size"].as_u64().unwrap();
        assert!(size == new || (done.is_none() && size == old), "{}: {size} bytes", self.disk);
        self.model.bytes.resize(size as usize, 0);
    }

    /// A wipe that is cut off has either done nothing or is finished for the next guest.
    fn wipe_and_return(&mut self) -> Front {
        let wiped =
            self.life.command(json!({"command": "wipe", "disk": self.disk}), false).is_some();
        let mut front = self.boot();
        let found = front.read(0, self.model.bytes.len() as u64).unwrap();
        let blank = found
            == if self.file == File::Backing {
                self.model.bytes.clone()
            } else {
                self.file.first_contents(found.len())
            };
        assert!(blank || (!wiped && found == self.model.bytes), "{}: half wiped", self.disk);
        self.model.bytes = found;
        front
    }
}

/// Does everything to a daemon for some `time`, and then shuts it down amid moves.
fn live(
    (daemon, scene): (&Daemon, &Scene),
    models: &mut [Model],
    tally: &Tally,
    rng: &mut Rng,
    time: Duration,
) {
    let life = &Life { daemon, scene, tally, ending: AtomicBool::new(false) };
    let ended = &AtomicBool::new(false);
    // This guest's disk has no image, so no signal ends the daemon while it is there.
    let mut anchor = Front::connect(&daemon.path("unsaved.sock"));
    let anchors_model = Model::filled(&mut anchor, 1);
    let _fronts: Vec<Option<Front>> = std::thread::scope(|scope| {
        let _ends = [SetOnDrop(&life.ending), SetOnDrop(ended)];
        let mut repeat = |action: fn(&Life<'_>, &mut Rng), past_the_guests: bool| {
            let mut rng = rng.fork();
            let done = if past_the_guests { ended } else { &life.ending };
            scope.spawn(move || {
                let _ends = SetOnDrop(&life.ending);
                while !done.load(Relaxed) {
                    action(life, &mut rng);
                }
            })
        };
        let killer = repeat(|life, rng| life.trouble_the_process(rng), false);
        repeat(|life, rng| life.trouble_a_device(rng), true);
        repeat(|life, rng| life.operate(rng), true);
        repeat(|life, rng| life.operate(rng), true);
        let mut guests = Vec::new();
        for ((disk, _, settings), model) in scene.disks.iter().zip(models) {
            guests.push(scope.spawn(move || {
                let _ends = SetOnDrop(&life.ending);
                let (is_swap, file) = (settings.contains("swap = true"), File::of(settings));
                // A signal would wait for the guest of a disk that is not saved.
                Some(Guest { life, disk, is_swap, file, model }.run())
                    .filter(|_| file == File::SavedOnExit)
            }));
        }

        let began = Instant::now();
        while began.elapsed() < time && !life.ending.load(Relaxed) {
            pause(20);
        }
        life.ending.store(true, Relaxed);
        killer.join().unwrap();
        let fronts = guests.into_iter().map(|guest| guest.join().unwrap()).collect();
        let pid = Pid::from_raw(daemon.child() as i32).unwrap();
        let child = pidfd_open(pid, PidfdFlags::empty());
        anchors_model.check_all(&mut anchor);
        drop(anchor);
        daemon::signal(daemon.parent(), Signal::TERM);
        pause(rng.u64(..100));
        if let Ok(child) = child
            && scene.survives_kills
            && rng.bool()
        {
            let _ = pidfd_send_signal(child, Signal::KILL);
        }
        eventually("the daemon has gone", || !daemon.path("control.sock").exists());
        fronts
    });
}

fn length_and_seed() -> (Duration, u64) {
    let setting = std::env::var("VRAM_CHAOS").unwrap_or("10".into());
    let (seconds, seed) = setting.split_once(',').unwrap_or((&setting, "1"));
    let number = |text: &str| text.parse().expect("VRAM_CHAOS is SECONDS or SECONDS,SEED");
    (Duration::from_secs(number(seconds)), number(seed))
}

pub fn nothing_costs_a_byte(scene: &Scene) {
    let (length, seed) = length_and_seed();
    let mut rng = Rng::with_seed(seed);
    let mut config = String::from("control = 'control.sock'\n");
    for (name, size, settings) in scene.disks {
        config += &format!("[[disk]]\nsocket-path = '{name}.sock'\nsize = {size}\n{settings}\n");
        if File::of(settings) == File::SavedOnExit {
            config += &format!("save-on-exit = '{name}.raw'\n");
        }
    }
    config += "[[disk]]\nsocket-path = 'unsaved.sock'\nsize = '1M'\ndevice = 'ram'\n";
    let launch = Launch::bare("--config disks.toml").file("disks.toml", config);
    let mut launch = launch.hooks("eager-zstd").file("sim:0", "mappable");
    if scene.gpus.contains(&"hsa:0") {
        launch = launch.with_hsa(true);
    }
    launch = launch.file("base.raw", File::Base.first_contents(BASE as usize));
    let mut models = Vec::new();
    for &(name, size, settings) in scene.disks {
        let file = File::of(settings);
        let mut model = Model::cached(file.first_contents(size as usize), rng.u64(..));
        model.any_order = file != File::SavedOnExit;
        if file == File::Backing {
            launch = launch.file(&format!("{name}.raw"), &model.bytes);
        }
        models.push(model);
    }
    let tally = Tally::default();
    let began = Instant::now();
    while began.elapsed() < length || !tally.missing(scene).is_empty() {
        assert!(
            began.elapsed() < length + 3 * PATIENCE,
            "never happened: {:?}",
            tally.missing(scene)
        );
        let mut daemon = scene.gpus.iter().fold(launch, |launch, gpu| launch.file(gpu, "")).start();
        let time = Duration::from_millis(rng.u64(3000..30_000)).min(length / 2);
        live((&daemon, scene), &mut models, &tally, &mut rng, time);
        daemon.await_exit();
        for ((name, size, settings), model) in scene.disks.iter().zip(&mut models) {
            if File::of(settings) == File::Base {
                assert!(
                    fs::read(daemon.path("base.raw")).unwrap()
                        == File::Base.first_contents(BASE as usize)
                );
                model.bytes = File::Base.first_contents(*size as usize);
                continue;
            }
            let path = daemon.path(&format!("{name}.raw"));
            let image = fs::read(&path).unwrap();
            assert!(image == model.bytes, "{name}: a wrong image was saved on exit");
            if rng.bool() && File::of(settings) == File::SavedOnExit {
                // This makes room to grow again.
                model.bytes.truncate(*size as usize);
                fs::remove_file(path.with_added_extension("guest")).unwrap();
                fs::write(path, &model.bytes).unwrap();
            }
        }
        let log = daemon.log().replace("has lost its connection", "");
        assert!(!log.contains("panicked") && !log.contains("lost"));
        launch = daemon.finish();
        tally.count("shutdown");
    }
    let requests: u64 = models.iter().map(|model| model.requests).sum();
    println!("seed {seed}, {requests} requests: {:#?}", tally.0.lock().unwrap());
}

#[test]
#[ignore = "slow"]
fn no_mix_of_kills_moves_saves_wipes_and_failing_allocations_costs_a_byte() {
    nothing_costs_a_byte(&Scene {
        disks: &[
            ("striped", 12 * MIB + 1536, "device = ['sim:0', 'sim:1']\nstripe-size = '64K'"),
            ("thin", 16 * MIB, "device = 'sim:1'\nthin = true\nspill = 'ram'"),
            ("plain", 6 * MIB, "device = 'ram'"),
            ("paging", 8 * MIB, "device = 'sim:2'\nswap = true\nthin = true\nmemory-limit = '4M'"),
            ("packed", 16 * MIB, "device = ['sim:0', 'sim:2']\ncompress = true\nspill = 'ram'"),
        ],
        gpus: &["sim:0", "sim:1", "sim:2"],
        survives_kills: true,
    });
}

#[test]
#[ignore = "slow"]
fn nor_does_it_on_backing_files_and_on_a_shared_base() {
    nothing_costs_a_byte(&Scene {
        disks: &[
            ("backed", 12 * MIB, "device = 'sim:0'\nbacking = 'backed.raw'\nmemory-limit = '8M'"),
            ("first", 12 * MIB, "device = 'sim:1'\nbase = 'base.raw'\nspill = 'ram'"),
            (
                "second",
                16 * MIB,
                "device = 'sim:1'\nbase = 'base.raw'\ncompress = true\nspill = 'ram'",
            ),
        ],
        gpus: &["sim:0", "sim:1"],
        survives_kills: true,
    });
}

#[test]
#[ignore = "needs ROCr"]
fn nor_does_it_on_compressed_disks_on_vulkan_hsa_and_files() {
    nothing_costs_a_byte(&Scene {
        disks: &[
            (
                "spilling",
                16 * MIB,
                "device = 'vulkan:0'\ncompress = true\nmemory-limit = '4M'\nspill = 'file:.'",
            ),
            ("striped", 12 * MIB, "device = ['hsa:0', 'sim:0']\ncompress = true\nspill = 'ram'"),
        ],
        gpus: &["vulkan:0", "hsa:0", "sim:0"],
        survives_kills: true,
    });
}

#[test]
#[ignore = "needs PoCL"]
fn nor_does_it_on_a_compressed_disk_on_opencl() {
    nothing_costs_a_byte(&Scene {
        disks: &[("packed", 12 * MIB, "device = 'opencl:1'\ncompress = true\nspill = 'ram'")],
        gpus: &["opencl:1", "sim:0"],
        survives_kills: false,
    });
}

#[test]
fn control_an_image_that_mixes_two_moments_or_tears_a_sector_is_noticed() {
    let sectors = |values: [u8; 2]| values.map(|value| [value; 512]).concat();
    let rounds = [vec![(0, vec![1; 512])], vec![(512, vec![2; 512])]];
    let fits = |image: &[u8]| wrong_sectors(image, sectors([0, 0]), &rounds).is_empty();
    assert!(fits(&sectors([0, 0])) && fits(&sectors([1, 0])) && fits(&sectors([1, 2])));
    assert!(!fits(&sectors([0, 2])));
    assert!(!fits(&[vec![1; 100], vec![0; 924]].concat()));
}
