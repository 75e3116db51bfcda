//! Stored segments.
