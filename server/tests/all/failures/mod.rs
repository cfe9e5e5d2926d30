//! Redis as it is in production: replicated, sharded, secured and failing.
