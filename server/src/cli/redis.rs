//! The flags that say how to reach Redis.
