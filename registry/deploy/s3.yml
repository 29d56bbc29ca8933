# CNCF Distribution, on S3 or a store that speaks its protocol. README.md says how to run it.
version: 0.1
log:
  level: warn
storage:
  # The keys come from REGISTRY_STORAGE_S3_ACCESSKEY and REGISTRY_STORAGE_S3_SECRETKEY.
  s3:
    bucket: example-bundles
    region: us-east-1
    # regionendpoint: https://s3.example.com # for any store but Amazon's
    forcepathstyle: true
    rootdirectory: /registry
    chunksize: 16777216 # of a multipart upload; each upload in progress holds two in memory
  redirect:
    disable: false # clients read blobs from the bucket; make it true unless they reach it by TLS
  delete:
    enabled: true
auth:
  htpasswd:
    realm: smolpack
    path: /etc/registry/htpasswd
http:
  addr: :5000
  relativeurls: true # so that it need not know the name that clients call it by
  draintimeout: 30s
  tls:
    certificate: /etc/registry/tls.crt
    key: /etc/registry/tls.key
    minimumtls: tls1.2
