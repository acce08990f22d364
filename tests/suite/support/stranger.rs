//! A second VM. It has a process of its own, since that is how the daemon tells VMs apart.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::front::*;
use super::memory::Memory;
use super::ring::{Buffer, readable, writable};

pub struct Stranger {
    /// It cannot reconnect as the same VM.
    pub front: Front,
    process: Child,
}

impl Stranger {
    /// Connected, with nothing sent yet. The kernel names the process that called `connect`.
    pub fn at(socket: &Path) -> Self {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let stream = rustix::net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
        let (fd, address) = (stream.as_raw_fd(), SocketAddrUnix::new(socket).unwrap());
        let mut command = Command::new("cat");
        // SAFETY: the descriptor stays open until the child has run this, which is one system call.
        unsafe {
            command
                .pre_exec(move || Ok(rustix::net::connect(BorrowedFd::borrow_raw(fd), &address)?));
        }
        let process = command.stdin(Stdio::piped()).spawn().unwrap();
        let profile = Profile::default();
        let front = Front::over(UnixStream::from(stream), profile, Memory::new(profile.memory));
        Self { front, process }
    }

    pub fn boot(socket: &Path) -> Self {
        let mut stranger = Self::at(socket);
        stranger.front.start().expect("the daemon hung up");
        stranger
    }

    /// `None` if the daemon hangs up first.
    fn request(&mut self, kind: u32, data: Buffer) -> Option<Result<(), u8>> {
        let front = &mut self.front;
        front.submit(0, &front.chain(kind, 0, &[data]));
        let mut is_done = false;
        super::eventually("the stranger has an answer", || {
            is_done = front.rings[0].reap(&front.memory).is_some();
            is_done || front.hung_up()
        });
        is_done.then(|| front.status())
    }

    /// Tries to read and to overwrite the disk's first page, unless the daemon hangs up. True if it
    /// was refused both.
    #[track_caller]
    pub fn is_kept_out(&mut self) -> bool {
        let page = [(IN, writable(DATA, 4096)), (OUT, readable(DATA, 4096))];
        let answers = page.map(|(kind, data)| self.request(kind, data));
        assert!(!answers.contains(&Some(Ok(()))), "a second VM was served");
        assert_eq!(self.front.memory.read(DATA, 4096), [0; 4096], "a second VM was shown data");
        answers == [Some(Err(IOERR)); 2]
    }

    pub fn end_process(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.end_process();
    }
}
