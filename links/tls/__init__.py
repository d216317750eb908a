"""TLS 1.3 on a link.

`endpoint` shakes hands, with the OpenSSL that `openssl` finds. A session then moves the records: the native one, or
`portable_session`. `link` gives that a socket's methods. Loading OpenSSL takes a while, so these are imported only
once a link is to be encrypted.
"""
