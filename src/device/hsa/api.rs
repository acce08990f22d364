//! The part of ROCr's interface that we use, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::device::{Error, ErrorKind, Result};

pub const LIBRARY: &str = "libhsa-runtime64.so.1";

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Default, PartialEq)]
        #[repr(C)]
        pub struct $name(pub u64);
    )*};
}
handles!(Agent, Pool, Signal);

pub type HsaStatus = u32;
pub type Visitor<T> = unsafe extern "C" fn(T, *mut c_void) -> HsaStatus;

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    HSA_STATUS_SUCCESS = 0,
    HSA_STATUS_ERROR_OUT_OF_RESOURCES = 0x1008,
    HSA_STATUS_ERROR_EXCEPTION = 0x1016,
    HSA_STATUS_ERROR_FATAL = 0x1026,
    HSA_STATUS_ERROR_MEMORY_FAULT = 43,
    HSA_AGENT_INFO_PROFILE = 4,
    HSA_AGENT_INFO_DEVICE = 17,
    HSA_PROFILE_FULL = 1,
    HSA_DEVICE_TYPE_CPU = 0,
    HSA_DEVICE_TYPE_GPU = 1,
    HSA_AMD_AGENT_INFO_BDFID = 0xA006,
    HSA_AMD_AGENT_INFO_PRODUCT_NAME = 0xA009,
    HSA_AMD_AGENT_INFO_DOMAIN = 0xA00F,
    HSA_AMD_SEGMENT_GLOBAL = 0,
    HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4,
    HSA_AMD_MEMORY_POOL_INFO_SEGMENT = 0,
    HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1,
    HSA_AMD_MEMORY_POOL_INFO_SIZE = 2,
    HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED = 5,
    HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE = 6,
    HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT = 7,
    HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE = 16,
}

// Newer than ROCr 5.2, whose headers the test checks against. An older library refuses them.
pub const HSA_AMD_AGENT_INFO_MEMORY_AVAIL: u32 = 0xA015;
pub const HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES: u32 = 0xA114;
/// ROCr calls it `AGENT_IS_APU = 1`, which is the bit's index and not its mask.
pub const MEMORY_PROPERTY_APU_MASK: u64 = 1 << 1;
pub type ExportDmabuf =
    unsafe extern "C" fn(*const c_void, usize, *mut c_int, *mut u64) -> HsaStatus;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            pub hsa_amd_portable_export_dmabuf: Option<ExportDmabuf>,
            _library: Library,
        }

        impl Functions {
            /// # Safety
            /// `library` is ROCr.
            unsafe fn bind(library: Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are ROCr's, and the library is kept loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        hsa_amd_portable_export_dmabuf:
                            library.get(b"hsa_amd_portable_export_dmabuf").ok().map(|it| *it),
                        _library: library,
                    })
                }
            }
        }

        /// Each function's name, result and arguments, as written here.
        #[cfg(test)]
        pub const FUNCTIONS: &[(&str, &str, &[&str])] =
            &[$((stringify!($name), stringify!($result), &[$(stringify!($argument)),*])),*];
    };
}

functions! {
    hsa_init() -> HsaStatus;
    hsa_status_string(HsaStatus, *mut *const c_char) -> HsaStatus;
    hsa_iterate_agents(Visitor<Agent>, *mut c_void) -> HsaStatus;
    hsa_agent_get_info(Agent, u32, *mut c_void) -> HsaStatus;
    hsa_memory_copy(*mut c_void, *const c_void, usize) -> HsaStatus;
    hsa_signal_create(i64, u32, *const Agent, *mut Signal) -> HsaStatus;
    hsa_signal_destroy(Signal) -> HsaStatus;
    hsa_signal_load_scacquire(Signal) -> i64;
    hsa_signal_store_screlease(Signal, i64) -> ();
    hsa_amd_agent_iterate_memory_pools(Agent, Visitor<Pool>, *mut c_void) -> HsaStatus;
    hsa_amd_memory_pool_get_info(Pool, u32, *mut c_void) -> HsaStatus;
    hsa_amd_memory_pool_allocate(Pool, usize, u32, *mut *mut c_void) -> HsaStatus;
    hsa_amd_memory_pool_free(*mut c_void) -> HsaStatus;
    hsa_amd_agents_allow_access(u32, *const Agent, *const u32, *const c_void) -> HsaStatus;
    hsa_amd_memory_lock(*mut c_void, usize, *mut Agent, c_int, *mut *mut c_void) -> HsaStatus;
    hsa_amd_memory_unlock(*mut c_void) -> HsaStatus;
    hsa_amd_memory_fill(*mut c_void, u32, usize) -> HsaStatus;
    hsa_amd_memory_async_copy(*mut c_void, Agent, *const c_void, Agent, usize, u32, *const Signal, Signal) -> HsaStatus;
    hsa_amd_interop_map_buffer(u32, *mut Agent, c_int, u32, *mut usize, *mut *mut c_void, *mut usize, *mut *const c_void) -> HsaStatus;
    hsa_amd_interop_unmap_buffer(*mut c_void) -> HsaStatus;
}

/// Calls ROCr and names the call in its error.
macro_rules! hsa {
    ($api:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($call), ($api.$call)($($argument),*))
    };
}
pub(super) use hsa;

impl Functions {
    /// The initialised runtime, which stays up for the life of the process.
    pub fn get() -> Result<&'static Functions> {
        static API: OnceLock<Result<Functions>> = OnceLock::new();
        static STARTED: OnceLock<Result<()>> = OnceLock::new();
        let load = || {
            let names = [LIBRARY, "/opt/rocm/lib/libhsa-runtime64.so.1"];
            // SAFETY: loading the vendor's runtime is the point.
            let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok());
            let library =
                library.ok_or_else(|| Error::unsupported("libhsa-runtime64.so.1 was not found"))?;
            // SAFETY: a library of that name is ROCr.
            unsafe { Functions::bind(library) }
                .map_err(|error| Error::unsupported(error.to_string()))
        };
        let api = API.get_or_init(load).as_ref().map_err(Error::clone)?;
        // SAFETY: it takes no arguments.
        STARTED.get_or_init(|| unsafe { hsa!(api, hsa_init()) }).clone()?;
        Ok(api)
    }

    /// The value of one of an agent's attributes. Those that we ask for have at most 64 bytes.
    pub fn agent_attribute(&self, agent: Agent, name: u32) -> Option<[u64; 8]> {
        let mut value = [0; 8];
        // SAFETY: the buffer holds any attribute that we ask for.
        let status = unsafe { (self.hsa_agent_get_info)(agent, name, value.as_mut_ptr().cast()) };
        (status == HSA_STATUS_SUCCESS).then_some(value)
    }

    pub fn agent_number(&self, agent: Agent, name: u32) -> Option<u64> {
        Some(self.agent_attribute(agent, name)?[0])
    }

    pub fn pool_number(&self, pool: Pool, name: u32) -> Option<u64> {
        let (get_info, mut value) = (self.hsa_amd_memory_pool_get_info, 0);
        // SAFETY: no attribute of a pool that we ask for is longer than the integer.
        let status = unsafe { get_info(pool, name, (&raw mut value).cast()) };
        (status == HSA_STATUS_SUCCESS).then_some(value)
    }

    pub fn check(&self, call: &str, status: HsaStatus) -> Result<()> {
        let kind = match status {
            HSA_STATUS_SUCCESS => return Ok(()),
            HSA_STATUS_ERROR_OUT_OF_RESOURCES => ErrorKind::OutOfMemory,
            HSA_STATUS_ERROR_EXCEPTION | HSA_STATUS_ERROR_FATAL | HSA_STATUS_ERROR_MEMORY_FAULT => {
                ErrorKind::Lost
            }
            _ => ErrorKind::Other,
        };
        let mut text = c"an unknown error".as_ptr();
        // SAFETY: ROCr stores a pointer to a static string, or leaves ours.
        let text = unsafe {
            (self.hsa_status_string)(status, &mut text);
            CStr::from_ptr(text).to_string_lossy()
        };
        // The text is the error's name, a colon and a paragraph.
        Err(Error::new(kind, format!("{call}: {}", text.split(':').next().unwrap_or_default())))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn c_type(rust: &str) -> String {
        if let Some(target) = rust.strip_prefix("*mut ") {
            return format!("{} *", c_type(target));
        }
        if let Some(target) = rust.strip_prefix("*const ") {
            return format!("{} const *", c_type(target));
        }
        let name = match rust {
            "()" | "c_void" => "void",
            "c_char" => "char",
            "c_int" => "int",
            "u32" | "HsaStatus" => "uint32_t",
            "i64" => "int64_t",
            "usize" => "size_t",
            "Agent" => "hsa_agent_t",
            "Pool" => "hsa_amd_memory_pool_t",
            "Signal" => "hsa_signal_t",
            "Visitor<Agent>" => "agent_visitor",
            "Visitor<Pool>" => "pool_visitor",
            other => panic!("no C type for {other}"),
        };
        name.into()
    }

    fn compiles(checks: &str) -> std::result::Result<(), String> {
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        let head = "#include <hsa/hsa.h>\n#include <hsa/hsa_ext_amd.h>\n\
            typedef uint32_t (*agent_visitor)(hsa_agent_t, void *);\n\
            typedef uint32_t (*pool_visitor)(hsa_amd_memory_pool_t, void *);\n";
        std::fs::write(&file, format!("{head}{checks}")).unwrap();
        let mut compiler = std::process::Command::new("cc");
        let output = compiler.args(["-fsyntax-only", "-Werror"]).arg(file.path()).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        if output.status.success() { Ok(()) } else { Err(errors.into()) }
    }

    #[test]
    #[ignore = "needs ROCr"]
    fn our_declarations_match_the_real_headers() {
        let mut checks = String::new();
        for (name, value) in CONSTANTS {
            checks += &format!("_Static_assert({name} == {value}, \"{name}\");\n");
        }
        let sizes = [size_of::<Agent>(), size_of::<Pool>(), size_of::<Signal>()];
        for (name, size) in ["Agent", "Pool", "Signal"].map(c_type).iter().zip(sizes) {
            checks += &format!("_Static_assert(sizeof({name}) == {size}, \"{name}\");\n");
        }
        for (name, result, arguments) in FUNCTIONS {
            let arguments = arguments.iter().map(|rust| c_type(rust)).join(", ");
            checks += &format!("{} (*our_{name})({arguments}) = {name};\n", c_type(result));
        }
        compiles(&checks).unwrap();
        compiles("uint32_t (*wrong)(int) = hsa_amd_memory_unlock;").unwrap_err();
    }
}
