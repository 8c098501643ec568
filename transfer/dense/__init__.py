"""Dense spans, which enter and leave a deployment by the protocol in proto/producer.proto."""
