//! Hears of GPU resets and faults, which ROCr would otherwise answer by ending the process.
//!
//! It does so for every AMD GPU of the host, so a hang of the built-in GPU would end a daemon
//! that serves from another card.

use std::ffi::c_void;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use parking_lot::Mutex;

use super::api::{Agent, HSA_STATUS_ERROR_FATAL, HSA_STATUS_SUCCESS, LIBRARY, Status};
use crate::device::{Error, ErrorKind, Result};

/// The start of `hsa_amd_event_t`. Both kinds that we handle name their agent first.
#[repr(C)]
struct Event {
    kind: u32,
    agent: Agent,
}

const MEMORY_FAULT: u32 = 0;
const RESET: u32 = 1;

type Handler = unsafe extern "C" fn(*const Event, *mut c_void) -> Status;
type Register = unsafe extern "C" fn(Handler, *mut c_void) -> Status;

// ROCr delivers only the first event of each kind, and none for resets before version 6.0. The
// device queues therefore do not rely on these, and ask their witness too.
static FAULTED: OnceLock<Agent> = OnceLock::new();
static WAS_RESET: OnceLock<Agent> = OnceLock::new();

unsafe extern "C" fn note(event: *const Event, _: *mut c_void) -> Status {
    // SAFETY: ROCr passes a live event.
    let event = unsafe { &*event };
    let noted = match event.kind {
        MEMORY_FAULT => &FAULTED,
        RESET => &WAS_RESET,
        // Any status but success leaves the event to ROCr.
        _ => return HSA_STATUS_ERROR_FATAL,
    };
    let _ = noted.set(event.agent);
    HSA_STATUS_SUCCESS
}

/// Takes the events over, if ROCr is running in this process, whoever started it.
pub fn outlive_resets_if_started() {
    static REGISTERED: Mutex<Option<Library>> = Mutex::new(None);
    let mut registered = REGISTERED.lock();
    if registered.is_some() || crate::sys::test_switch::on("no-reset-handler") {
        return;
    }
    // SAFETY: this loads nothing, but only finds a library that is loaded already.
    let Ok(library) = (unsafe { Library::open(Some(LIBRARY), RTLD_LAZY | libc::RTLD_NOLOAD) })
    else {
        return;
    };
    // SAFETY: the signature is ROCr's. A ROCr that has not been started gives an error.
    let status = unsafe {
        let register = library.get::<Register>(b"hsa_amd_register_system_event_handler");
        register.map(|register| register(note, std::ptr::null_mut()))
    };
    if matches!(status, Ok(HSA_STATUS_SUCCESS)) {
        *registered = Some(library);
    }
}

/// Fails once ROCr has reported trouble on this GPU.
pub fn check(agent: Agent) -> Result<()> {
    if WAS_RESET.get() == Some(&agent) {
        Err(Error::new(ErrorKind::Lost, "ROCr reports that the GPU was reset"))
    } else if FAULTED.get() == Some(&agent) {
        Err(Error::new(ErrorKind::Lost, "ROCr reports a memory fault on the GPU"))
    } else {
        Ok(())
    }
}
