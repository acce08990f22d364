//! Keeps a copy of a disk in step on another host, so that its guest can migrate.
