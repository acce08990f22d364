//! The socket at which a disk waits for front ends.

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use parking_lot::Mutex;

/// It can be replaced while a thread waits at it, as when its file has been deleted.
pub struct Listener(Mutex<Option<Arc<UnixListener>>>);

impl Listener {
    pub fn new(socket: Option<UnixListener>) -> Self {
        Self(Mutex::new(socket.map(Arc::new)))
    }

    /// `None` for a disk whose socket was passed in connected.
    pub fn get(&self) -> Option<Arc<UnixListener>> {
        self.0.lock().clone()
    }

    pub fn replace(&self, socket: UnixListener) {
        *self.0.lock() = Some(Arc::new(socket));
    }
}
