"""What the processes need of Ray and Serve: the key-value store, draining, the relay and the embedded Ray."""
