//! The client and the tower layer, against a real server.
