//! ROCr's GPU agents: finding them, their memory, and hearing of their resets and faults.
//!
//! Without a handler, ROCr answers such events by ending the process. It does so for every AMD GPU
//! of the host, so a hang of the built-in GPU would end a daemon that serves from another card.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};
use parking_lot::Mutex;

use super::api::*;
use crate::device::spec::pci_address;
use crate::device::{self, Api, Class, Error, ExportedMemory, Info, Memory, Pin, Place, Result};

/// A GPU agent with the pool that holds its VRAM.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub api: &'static Functions,
    pub agent: Agent,
    /// The agent that stands for host memory in a copy.
    pub cpu: Agent,
    pub pool: Pool,
    /// Allocations are a multiple of this.
    pub granule: usize,
}

unsafe extern "C" fn collect<T>(item: T, list: *mut c_void) -> HsaStatus {
    // SAFETY: every caller passes a live Vec<T>.
    unsafe { &mut *list.cast::<Vec<T>>() }.push(item);
    HSA_STATUS_SUCCESS
}

/// The agent's coarse-grained global pool, if we may allocate from it with our alignment.
fn vram_pool(api: &Functions, agent: Agent) -> Option<Pool> {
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

fn describe(
    api: &'static Functions,
    agent: Agent,
    cpu: Agent,
    index: usize,
) -> Option<(Gpu, Info)> {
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
    let name = api.agent_attribute(agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME)?.map(u64::to_ne_bytes);
    let name = name.as_flattened().split(|&byte| byte == 0).next()?;
    let info = Info {
        api: Api::Hsa,
        index,
        name: String::from_utf8_lossy(name).into(),
        pci: number(HSA_AMD_AGENT_INFO_BDFID).map(address),
        class: if apu { Class::Integrated } else { Class::Discrete },
        total,
        max_allocation: largest - largest % granule,
    };
    Some((Gpu { api, agent, cpu, pool, granule: granule as usize }, info))
}

pub fn gpus() -> Result<Vec<(Gpu, Info)>> {
    let api = Functions::get()?;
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

type Handler = unsafe extern "C" fn(*const Event, *mut c_void) -> HsaStatus;
type Register = unsafe extern "C" fn(Handler, *mut c_void) -> HsaStatus;

// ROCr delivers only the first event of each kind, and none for resets before version 6.0. So
// the device queues do not rely on these, and run a completion check too.
static FAULTED: OnceLock<Agent> = OnceLock::new();
static WAS_RESET: OnceLock<Agent> = OnceLock::new();

unsafe extern "C" fn handle_event(event: *const Event, _: *mut c_void) -> HsaStatus {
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

/// Installs our event handler, if ROCr is running in this process, whoever started it.
pub fn handle_resets_if_started() {
    static REGISTERED: Mutex<Option<Library>> = Mutex::new(None);
    let mut registered = REGISTERED.lock();
    if registered.is_some() || crate::sys::test_switch::on("no-reset-handler") {
        return;
    }
    let flags = RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: this loads nothing, but only finds a library that is loaded already.
    let Ok(library) = (unsafe { Library::open(Some(LIBRARY), flags) }) else { return };
    // SAFETY: the signature is ROCr's. A ROCr that has not been started gives an error.
    let status = unsafe {
        let register = library.get::<Register>(b"hsa_amd_register_system_event_handler");
        register.map(|register| register(handle_event, null_mut()))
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

pub struct HsaMemory {
    api: &'static Functions,
    base: usize,
    /// Where an imported allocation starts in its dma-buf.
    imported_at: Option<usize>,
    len: usize,
}

impl HsaMemory {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let (api, len, mut base) = (gpu.api, len.next_multiple_of(gpu.granule), null_mut());
        // SAFETY: the pointers are to live values, and access is granted to what was just made.
        unsafe {
            hsa!(api, hsa_amd_memory_pool_allocate(gpu.pool, len, 0, &mut base))?;
            let vram = Self { api, base: base as usize, imported_at: None, len };
            hsa!(api, hsa_amd_agents_allow_access(1, &gpu.agent, null(), base))?;
            Ok(vram)
        }
    }

    pub fn import(gpu: &Gpu, exported: &ExportedMemory, len: usize) -> Result<Self> {
        let (api, fd, offset) = (gpu.api, exported.fd.as_raw_fd(), exported.detail as usize);
        let (mut agent, mut size, mut base) = (gpu.agent, 0, null_mut());
        let map = api.hsa_amd_interop_map_buffer;
        // SAFETY: the pointers are to live values or, for the metadata, null as allowed.
        let status =
            unsafe { map(1, &mut agent, fd, 0, &mut size, &mut base, null_mut(), null_mut()) };
        api.check("hsa_amd_interop_map_buffer", status)?;
        let vram = Self { api, base: base as usize, imported_at: Some(offset), len };
        if offset + len > size {
            return Err(Error::other("the imported buffer is too short"));
        }
        Ok(vram)
    }
}

impl Memory for HsaMemory {
    fn place(&self) -> Place {
        Place::flat(self.base as u64).at(self.imported_at.unwrap_or(0))
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let export = self.api.hsa_amd_portable_export_dmabuf;
        let export = export.ok_or_else(|| Error::unsupported("this ROCr cannot export memory"))?;
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the range is this allocation. On success the new descriptor is ours.
        unsafe {
            let status = export(self.base as *const c_void, self.len, &mut fd, &mut offset);
            self.api.check("hsa_amd_portable_export_dmabuf", status)?;
            Ok(ExportedMemory { fd: OwnedFd::from_raw_fd(fd), detail: offset })
        }
    }
}

impl Drop for HsaMemory {
    fn drop(&mut self) {
        let free = match self.imported_at {
            Some(_) => self.api.hsa_amd_interop_unmap_buffer,
            None => self.api.hsa_amd_memory_pool_free,
        };
        // SAFETY: the address came from the matching call, and no job uses it any more.
        unsafe { free(self.base as *mut c_void) };
    }
}

/// Host memory that is locked, which is ROCr's word for pinned.
pub struct Locked {
    api: &'static Functions,
    host: usize,
    /// The GPU's address for the memory, which may differ from the host's.
    agent_address: u64,
}

impl Locked {
    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn new(gpu: &Gpu, host: *mut u8, len: usize) -> Result<Self> {
        let (api, mut agent, mut address) = (gpu.api, gpu.agent, null_mut());
        // SAFETY: as the caller promises.
        unsafe { hsa!(api, hsa_amd_memory_lock(host.cast(), len, &mut agent, 1, &mut address)) }?;
        Ok(Self { api, host: host as usize, agent_address: address as u64 })
    }
}

impl Pin for Locked {
    fn place(&self) -> Place {
        Place::flat(self.agent_address)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: the range was locked, and no job uses it any more.
        unsafe { (self.api.hsa_amd_memory_unlock)(self.host as *mut c_void) };
    }
}
