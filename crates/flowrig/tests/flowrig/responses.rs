//! The Responses API as coding agents and SDKs use it.
