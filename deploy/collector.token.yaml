extensions:
  bearertokenauth:
    token: ${env:OTLP_TOKEN}
receivers:
  otlp:
    protocols:
      grpc: {auth: {authenticator: bearertokenauth}}
      http: {auth: {authenticator: bearertokenauth}}
service:
  extensions: [bearertokenauth]
