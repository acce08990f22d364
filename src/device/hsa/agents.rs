//! Finds ROCr's GPU agents and their memory pools, and hears of their resets and faults.
//!
//! Without a handler, ROCr answers those events by ending the process. It does so for every AMD GPU
//! of the host, so a hang of the built-in GPU would end a daemon that serves from another card.

use std::ffi::c_void;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use parking_lot::Mutex;

use super::api::*;
use crate::device::spec::{pci_address, text_before_nul};
use crate::device::{self, Class, Error, Info, Result};

/// A GPU agent with the pool that holds its VRAM.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub api: &'static Api,
    pub agent: Agent,
    /// The agent that stands for host memory in a copy.
    pub cpu: Agent,
    pub pool: Pool,
    /// Allocations are a multiple of this.
    pub granule: usize,
}

unsafe extern "C" fn collect<T>(item: T, list: *mut c_void) -> Status {
    // SAFETY: every caller passes a live Vec<T>.
    unsafe { &mut *list.cast::<Vec<T>>() }.push(item);
    HSA_STATUS_SUCCESS
}

/// The agent's coarse-grained global pool, if we may allocate from it with our alignment.
fn vram_pool(api: &Api, agent: Agent) -> Option<Pool> {
    let mut pools: Vec<Pool> = Vec::new();
    let list = (&raw mut pools).cast();
    // SAFETY: the callback gets the list that it expects.
    unsafe { hsa!(api, hsa_amd_agent_iterate_memory_pools(agent, collect::<Pool>, list)) }.ok()?;
    pools.into_iter().find(|&pool| {
        let get = |name| api.pool_number(pool, name).unwrap_or(0);
        let flags = get(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS) as u32;
        get(HSA_AMD_MEMORY_POOL_INFO_SEGMENT) == u64::from(HSA_AMD_SEGMENT_GLOBAL)
            && flags & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED != 0
            && get(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED) != 0
            && get(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT) >= device::ALIGNMENT as u64
    })
}

fn describe(api: &'static Api, agent: Agent, cpu: Agent, index: usize) -> Option<(Gpu, Info)> {
    let pool = vram_pool(api, agent)?;
    let number = |name| api.agent_number(agent, name);
    let total = api.pool_number(pool, HSA_AMD_MEMORY_POOL_INFO_SIZE)?;
    let granule = api.pool_number(pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE)?.max(1);
    let largest = api.pool_number(pool, HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE).unwrap_or(total);
    let apu = number(HSA_AGENT_INFO_PROFILE) == Some(HSA_PROFILE_FULL.into())
        || number(HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES)
            .is_some_and(|flags| flags & MEMORY_PROPERTY_APU_MASK != 0);
    let domain = number(HSA_AMD_AGENT_INFO_DOMAIN).unwrap_or(0) as u32;
    let address =
        |id: u64| pci_address(domain, id as u32 >> 8 & 0xff, id as u32 >> 3 & 0x1f, id as u32 & 7);
    let name = api.agent_attribute(agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME)?;
    let info = Info {
        api: device::Api::Hsa,
        index,
        name: text_before_nul(name.map(u64::to_ne_bytes).as_flattened()),
        pci: number(HSA_AMD_AGENT_INFO_BDFID).map(address),
        class: if apu { Class::Integrated } else { Class::Discrete },
        total,
        max_allocation: largest - largest % granule,
    };
    Some((Gpu { api, agent, cpu, pool, granule: granule as usize }, info))
}

pub fn gpus() -> Result<Vec<(Gpu, Info)>> {
    let api = Api::get()?;
    handle_resets_if_started();
    let mut agents: Vec<Agent> = Vec::new();
    // SAFETY: the callback gets the list that it expects.
    unsafe { hsa!(api, hsa_iterate_agents(collect::<Agent>, (&raw mut agents).cast())) }?;
    let is = |agent, kind: u32| api.agent_number(agent, HSA_AGENT_INFO_DEVICE) == Some(kind.into());
    let cpu = agents.iter().copied().find(|&agent| is(agent, HSA_DEVICE_TYPE_CPU));
    let cpu = cpu.ok_or_else(|| Error::unsupported("ROCr shows no CPU agent"))?;
    let mut gpus = Vec::new();
    for agent in agents.into_iter().filter(|&agent| is(agent, HSA_DEVICE_TYPE_GPU)) {
        gpus.extend(describe(api, agent, cpu, gpus.len()));
    }
    Ok(gpus)
}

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

// ROCr delivers only the first event of each kind, and none for resets before version 6.0. So
// the device queues do not rely on these, and run a completion check too.
static FAULTED: OnceLock<Agent> = OnceLock::new();
static WAS_RESET: OnceLock<Agent> = OnceLock::new();

unsafe extern "C" fn handle_event(event: *const Event, _: *mut c_void) -> Status {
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
pub fn handle_resets_if_started() {
    static REGISTERED: Mutex<Option<Library>> = Mutex::new(None);
    let mut registered = REGISTERED.lock();
    if registered.is_some() || crate::sys::test_switch::on("no-reset-handler") {
        return;
    }
    let flags = RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: this loads nothing, but only finds a library that is loaded already.
    let Ok(library) = (unsafe { Library::open(Some(LIBRARY), flags) }) else {
        return;
    };
    // SAFETY: the signature is ROCr's. A ROCr that has not been started gives an error.
    let status = unsafe {
        let register = library.get::<Register>(b"hsa_amd_register_system_event_handler");
        register.map(|register| register(handle_event, std::ptr::null_mut()))
    };
    if matches!(status, Ok(HSA_STATUS_SUCCESS)) {
        *registered = Some(library);
    }
}

impl Gpu {
    /// Fails once ROCr has reported trouble on this GPU.
    pub fn check_events(&self) -> Result<()> {
        if WAS_RESET.get() == Some(&self.agent) {
            Err(Error::lost("ROCr reports that the GPU was reset"))
        } else if FAULTED.get() == Some(&self.agent) {
            Err(Error::lost("ROCr reports a memory fault on the GPU"))
        } else {
            Ok(())
        }
    }
}
