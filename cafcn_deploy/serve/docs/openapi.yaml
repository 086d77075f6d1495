openapi: 3.0.3
info:
  title: cafcn-deploy
  description: >-
    Masks the object that photos have in common, or finds objects that you have named.
    `/health` gives this server's limits. Every refusal is JSON with the key `error`.
security: [{}, {token: []}]
paths:
  /v1/predict:
    post:
      operationId: predict
      tags: [Masks]
      summary: Mask photos
      description: >-
        Without `object`, the photos are searched for the server's `--reference` objects, and without those they are
        their own group. A photo that cannot be read gets a line with `error`, and the others are done.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [photos]
              properties:
                photos: {$ref: "#/components/schemas/Files"}
                object:
                  description: The name of an object to find. Repeat it for several, which then compete.
                  type: array
                  items: {type: string, example: ""}
            encoding:
              object: {style: form, explode: true}
      responses:
        "200":
          description: A line for each photo and object, in the photos' order.
          content:
            application/json:
              schema:
                type: object
                required: [results]
                properties:
                  results:
                    type: array
                    items:
                      oneOf: [{$ref: "#/components/schemas/Result"}, {$ref: "#/components/schemas/Failure"}]
        "404": &unknown
          description: No object has that name.
          content: &error
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "413": &large
          description: Too many bytes or photos.
          content: *error
        "503": &busy
          description: Busy. Try again after `Retry-After` seconds.
          content: *error
        default: &refused
          description: 400, a bad field; 401, no token; 403, another site's page; 408, too slow; 415, not multipart.
          content: *error
  /v1/objects:
    get:
      operationId: listObjects
      tags: [Objects]
      summary: List the objects
      responses:
        "200":
          description: The objects, by name.
          content:
            application/json:
              schema:
                type: object
                required: [objects]
                properties:
                  objects: {type: array, items: {$ref: "#/components/schemas/NamedObject"}}
        default: *refused
  /v1/objects/{name}:
    parameters:
      - {name: name, in: path, required: true, schema: {type: string, maxLength: 100}}
    put:
      operationId: putObject
      tags: [Objects]
      summary: Keep an object's reference photos
      description: It replaces any object of that name, and survives a restart. If a photo is refused, nothing changes.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [photos]
              properties:
                photos: {$ref: "#/components/schemas/Files"}
                masks: {$ref: "#/components/schemas/Files"}
                boxes:
                  description: X,Y,WIDTH,HEIGHT for each photo, or empty. Give `masks` or `boxes` if they show more.
                  type: array
                  items: {type: string, example: ""}
            encoding:
              boxes: {style: form, explode: true}
      responses:
        "200":
          description: Replaced.
          content: &object
            application/json:
              schema: {$ref: "#/components/schemas/NamedObject"}
        "201": {description: Made., content: *object}
        "409": &fixed
          description: The object comes from `--reference`, or there is no room for another.
          content: *error
        "413": *large
        "503": *busy
        default: *refused
    get:
      operationId: getObject
      tags: [Objects]
      summary: Describe an object
      responses:
        "200": {description: The object., content: *object}
        "404": *unknown
        default: *refused
    delete:
      operationId: deleteObject
      tags: [Objects]
      summary: Delete an object
      responses:
        "204": {description: Deleted.}
        "404": *unknown
        "409": *fixed
        default: *refused
  /health:
    get:
      operationId: health
      tags: [Monitoring]
      summary: Whether the model is ready
      description: It needs no token, but without one it gives only `status`.
      responses:
        "200":
          description: Ready.
          content:
            application/json:
              schema:
                type: object
                required: [status]
                properties:
                  status: {type: string, enum: [ok]}
                  version: {type: string}
                  model: {type: string}
                  engine: {type: string}
                  limits: {type: object, additionalProperties: {type: integer}}
  /metrics:
    get:
      operationId: metrics
      tags: [Monitoring]
      summary: Prometheus metrics
      responses:
        "200":
          description: Requests, their times, photos, the queue and the process.
          content:
            text/plain:
              schema: {type: string}
        default: *refused
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "Needed unless the server is on loopback and was given none."}
  schemas:
    Files:
      type: array
      items: {type: string, format: binary}
    Result:
      type: object
      required: [name, present, score, quality, area, box, width, height, instances, mask]
      properties:
        name: {type: string, description: The uploaded file's name.}
        object: {type: string, description: Only with several objects.}
        present: {type: boolean}
        score: {type: number, description: The probability that the object is in the photo.}
        quality: {type: number, description: An estimate of the mask's IoU with the truth.}
        area: {type: number, description: The mask's share of the photo.}
        box: &box
          description: x, y, width and height.
          type: array
          nullable: true
          items: {type: integer}
          minItems: 4
          maxItems: 4
        width: {type: integer, description: Of the upright photo.}
        height: {type: integer}
        instances:
          description: The mask's separate regions, the largest first.
          type: array
          items:
            type: object
            required: [box, area, score]
            properties:
              box: *box
              area: {type: number}
              score: {type: number}
        mask:
          description: COCO's compressed RLE.
          type: object
          required: [size, counts]
          properties:
            size: {type: array, items: {type: integer}, description: Height and width.}
            counts: {type: string}
    Failure:
      type: object
      required: [name, error]
      properties:
        name: {type: string}
        error: {type: string}
    NamedObject:
      type: object
      required: [name, photos, read_only]
      properties:
        name: {type: string}
        photos: {type: array, items: {type: string}}
        read_only: {type: boolean, description: Whether it comes from `--reference`.}
    Error:
      type: object
      required: [error]
      properties:
        error: {type: string}
